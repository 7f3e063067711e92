//! Who holds memory, and what the streams do.
