//! Tests of the reader, on the files that `fixtures/make.py` writes and on files built here.

mod damage;
mod limits;
mod reading;
mod rules;
mod support;
mod writer;
