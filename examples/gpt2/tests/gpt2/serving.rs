//! How requests join, leave and fail, with a tiny model on the platform in `GPT2_TEST_PLATFORM`.

use anyhow::Result;
use ebbtide::{Array, Client, ClientBuilder, ErrorKind, Graph, HostCallback, LoadOptions};
use gpt2::{Choice, Model, RequestId, Server};

use crate::client;
use crate::tiny::{self, DAMAGED_POSITION, VOCABULARY};
use crate::transcript::Transcript;

struct Rig {
    client: Client,
    model: Model,
}

/// A request that has been submitted.
struct Request {
    id: RequestId,
    length: usize,
    count: usize,
}

/// A prompt of this length. Those of different lengths differ from their first token on.
fn prompt(length: usize) -> Vec<u32> {
    (0..length).map(|it| ((length + it * 7) % VOCABULARY) as u32).collect()
}

fn submit(server: &mut Server, length: usize, count: usize) -> Result<Request> {
    Ok(Request { id: server.submit(&prompt(length), count)?, length, count })
}

impl Rig {
    fn new(builder: ClientBuilder) -> Result<Self> {
        let client = client(builder)?;
        Ok(Self { model: tiny::load(&client.stream()?)?, client })
    }

    /// Checks that each request got all the tokens and logits that it gets alone.
    fn check_whole<'a>(
        &self,
        transcript: &Transcript,
        requests: impl IntoIterator<Item = &'a Request>,
    ) -> Result<()> {
        for Request { id, length, count } in requests {
            let alone: Vec<Choice> =
                self.model.generate(&prompt(*length), *count)?.collect::<Result<_>>()?;
            assert_eq!(alone.len(), *count);
            assert_eq!(transcript.choices[id], alone, "for the prompt of {length} tokens");
        }
        Ok(())
    }

    /// Queues work that should write `view` and fails, on a stream that is not the model's.
    fn spoil(&self, view: &Array) -> Result<()> {
        let mut graph = Graph::new("restore a page");
        let page = graph.hold_mut(view);
        graph.call(0, &[], &[&page]);
        let fail = HostCallback::new(|_| Err("the disk is gone".into()));
        let restore = self.client.compile_and_load(&graph, LoadOptions::new().callback(fail))?;
        self.client.stream()?.execute(&restore, &[])?;
        Ok(())
    }
}

#[test]
fn requests_join_and_leave_between_steps() -> Result<()> {
    let rig = Rig::new(Client::builder())?;
    let mut server = rig.model.serve(2, 8)?;
    let mut transcript = Transcript::default();
    let long = submit(&mut server, 5, 20)?;
    assert_eq!(transcript.step(&mut server)?, [long.id]);

    let short = submit(&mut server, 3, 2)?;
    let wordy = submit(&mut server, 50, 3)?;
    assert_eq!(transcript.step(&mut server)?, [long.id, short.id]);
    assert_eq!(transcript.step(&mut server)?, [long.id, short.id]);
    // The third takes the place of the second. Its prompt takes two steps, and the first goes on.
    assert_eq!(transcript.step(&mut server)?, [long.id]);
    assert_eq!(transcript.step(&mut server)?, [long.id, wordy.id]);
    transcript.finish(&mut server)?;
    rig.check_whole(&transcript, [&long, &short, &wordy])
}

#[test]
fn requests_wait_for_pages_and_give_them_back() -> Result<()> {
    let rig = Rig::new(Client::builder())?;
    let mut server = rig.model.serve(8, 5)?;
    let mut transcript = Transcript::default();
    let first = submit(&mut server, 16, 2)?;
    let second = submit(&mut server, 10, 20)?;
    let third = submit(&mut server, 15, 30)?;
    assert_eq!(transcript.step(&mut server)?, [first.id, second.id]);
    assert_eq!(server.free_pages(), 1);
    assert_eq!(transcript.step(&mut server)?, [first.id, second.id]);
    assert_eq!(server.free_pages(), 3);
    // The third gets pages that are not adjacent, of which two still hold the first one's keys.
    assert_eq!(transcript.step(&mut server)?, [second.id, third.id]);
    assert_eq!(server.free_pages(), 0);

    let mut requests = vec![first, second, third];
    for length in 1..=12 {
        requests.push(submit(&mut server, length * 4, 13 - length)?);
    }
    transcript.finish(&mut server)?;
    assert_eq!(server.free_pages(), 5);
    rig.check_whole(&transcript, &requests)
}

#[test]
fn a_cancelled_request_gets_no_more_tokens_and_frees_its_pages() -> Result<()> {
    let rig = Rig::new(Client::builder())?;
    let mut server = rig.model.serve(2, 4)?;
    let mut transcript = Transcript::default();
    let running = submit(&mut server, 9, 20)?;
    let kept = submit(&mut server, 4, 5)?;
    let waiting = submit(&mut server, 2, 5)?;
    transcript.step(&mut server)?;
    assert_eq!(server.free_pages(), 1);
    server.cancel(running.id);
    server.cancel(waiting.id);
    assert_eq!(server.free_pages(), 3);
    transcript.finish(&mut server)?;
    assert_eq!(transcript.choices[&running.id].len(), 1);
    assert!(!transcript.choices.contains_key(&waiting.id));
    rig.check_whole(&transcript, [&kept])
}

#[test]
fn failed_work_on_one_requests_page_leaves_the_other_seven_whole() -> Result<()> {
    let rig = Rig::new(Client::builder())?;
    let mut server = rig.model.serve(8, 16)?;
    let mut transcript = Transcript::default();
    let mut requests =
        (1..=8).map(|length| submit(&mut server, length, 20)).collect::<Result<Vec<_>>>()?;
    assert_eq!(transcript.step(&mut server)?.len(), 8);
    let failing = requests.remove(3);
    // This one has to wait, and then takes over the failed request's pages.
    requests.push(submit(&mut server, 9, 20)?);

    let page = &server.pages_of(failing.id)?[1];
    rig.spoil(page)?;
    assert!(page.block_until_ready().is_err());
    for view in server.pages_of(requests[0].id)? {
        view.block_until_ready()?;
    }
    assert_eq!(transcript.step(&mut server)?.len(), 8);
    transcript.finish(&mut server)?;
    assert_eq!(transcript.failures.len(), 1);
    let failure = &transcript.failures[&failing.id];
    assert!(failure.contains("the disk is gone"), "{failure}");
    assert_eq!(server.free_pages(), 16);
    rig.check_whole(&transcript, &requests)
}

#[test]
fn an_interrupted_step_fails_no_request() -> Result<()> {
    let rig = Rig::new(Client::builder())?;
    let mut server = rig.model.serve(2, 2)?;
    let mut transcript = Transcript::default();
    let request = submit(&mut server, 3, 5)?;
    transcript.step(&mut server)?;
    // A write of the request's page, which changes nothing, is kept unfinished behind a callback.
    let page = &server.pages_of(request.id)?[0];
    let stream = rig.client.stream()?;
    let saved = stream.copy_of(page)?;
    let (release, released) = std::sync::mpsc::channel::<()>();
    stream.call(move || _ = released.recv())?;
    stream.copy(&saved, page)?;
    assert!(ebbtide::interruptible(|| true, || server.step()).is_err());
    drop(release);
    transcript.finish(&mut server)?;
    rig.check_whole(&transcript, [&request])
}

#[test]
fn a_server_goes_on_after_all_its_pages_have_failed() -> Result<()> {
    let rig = Rig::new(Client::builder())?;
    let mut server = rig.model.serve(2, 2)?;
    let mut transcript = Transcript::default();
    let cancelled = submit(&mut server, 3, 5)?;
    let running = submit(&mut server, 4, 5)?;
    transcript.step(&mut server)?;
    for id in [cancelled.id, running.id] {
        server.pages_of(id)?.iter().try_for_each(|view| rig.spoil(view))?;
    }
    // One of the failed pages is then on the free list.
    server.cancel(cancelled.id);
    let later = submit(&mut server, 20, 5)?;
    transcript.finish(&mut server)?;
    assert_eq!(transcript.failures.keys().collect::<Vec<_>>(), [&running.id]);
    rig.check_whole(&transcript, [&later])
}

#[test]
fn numbers_that_go_wrong_in_one_request_reach_no_other() -> Result<()> {
    let rig = Rig::new(Client::builder())?;
    let mut server = rig.model.serve(3, 7)?;
    let mut transcript = Transcript::default();
    let failing = submit(&mut server, DAMAGED_POSITION - 1, 8)?;
    let beside = submit(&mut server, 6, 20)?;
    // This one takes over the failed request's pages, and stops just short of the NaNs in them.
    let after = submit(&mut server, DAMAGED_POSITION - 4, 4)?;
    transcript.finish(&mut server)?;
    assert_eq!(transcript.choices[&failing.id].len(), 2);
    assert_eq!(transcript.failures.len(), 1);
    assert!(transcript.failures[&failing.id].contains("NaN"));
    rig.check_whole(&transcript, [&beside, &after])
}

#[test]
fn a_step_that_lacks_memory_can_be_tried_again() -> Result<()> {
    let rig = Rig::new(Client::builder().memory_limit(8 << 20))?;
    let mut server = rig.model.serve(2, 4)?;
    let mut transcript = Transcript::default();
    let requests = [submit(&mut server, 5, 6)?, submit(&mut server, 12, 9)?];
    transcript.step(&mut server)?;

    let mut hoard = Vec::new();
    for bytes in [1 << 20, 1 << 16, 1 << 12] {
        hoard.extend(std::iter::from_fn(|| rig.client.empty::<u8>([bytes]).ok()));
    }
    let error = transcript.step(&mut server).unwrap_err();
    assert_eq!(error.downcast_ref().map(ebbtide::Error::kind), Some(ErrorKind::OutOfMemory));
    drop(hoard);
    transcript.finish(&mut server)?;
    rig.check_whole(&transcript, &requests)
}

#[test]
fn sizes_that_cannot_be_served_are_refused() -> Result<()> {
    let rig = Rig::new(Client::builder())?;
    let refusal = |batch, pages| rig.model.serve(batch, pages).err().unwrap().to_string();
    assert!(refusal(0, 1).contains("the batch is 0"));
    assert!(refusal(65, 1).contains("from 1 to 64"));
    assert!(refusal(1, 0).contains("has 0 pages"));
    assert!(refusal(1, usize::MAX).contains("needs 1 to"));

    let mut server = rig.model.serve(64, 2)?;
    let mut refusal = |prompt: &[u32], count| server.submit(prompt, count).unwrap_err().to_string();
    assert!(refusal(&prompt(30), 4).contains("need 3 pages, and the cache has 2"));
    assert!(refusal(&[VOCABULARY as u32], 1).contains("outside the vocabulary"));
    assert!(refusal(&[], 1).contains("empty"));
    assert!(server.is_idle() && server.step()?.is_empty());
    Ok(())
}
