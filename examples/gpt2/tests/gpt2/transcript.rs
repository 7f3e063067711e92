//! A record of a server's events.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use gpt2::{Choice, RequestId, Server};

#[derive(Default)]
pub(crate) struct Transcript {
    pub(crate) choices: HashMap<RequestId, Vec<Choice>>,
    /// The message of each request that has failed, with its causes.
    pub(crate) failures: HashMap<RequestId, String>,
    ended: HashSet<RequestId>,
}

impl Transcript {
    /// Records one step, and returns the requests that got a token in it.
    pub(crate) fn step(&mut self, server: &mut Server) -> Result<Vec<RequestId>> {
        let mut advanced = Vec::new();
        for event in server.step()? {
            assert!(!self.ended.contains(&event.request), "{event:?} follows the last");
            self.ended.extend(event.is_last.then_some(event.request));
            match event.choice {
                Ok(choice) => {
                    self.choices.entry(event.request).or_default().push(choice);
                    advanced.push(event.request);
                }
                Err(error) => {
                    assert!(event.is_last, "{error:#}");
                    self.failures.insert(event.request, format!("{error:#}"));
                }
            }
        }
        Ok(advanced)
    }

    /// Records steps until every request has ended.
    pub(crate) fn finish(&mut self, server: &mut Server) -> Result<()> {
        while !server.is_idle() {
            self.step(server)?;
        }
        Ok(())
    }
}
