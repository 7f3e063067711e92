//! A binding for an interpreter whose objects may only be freed under its lock.

use std::sync::{Mutex, MutexGuard};
use std::thread;

use ebbtide_refmgr::{KeepAlive, RefManager, Release};

struct Interpreter {
    live_objects: usize,
}

struct Object(&'static str);

/// Makes `collect` demand the interpreter's lock.
enum UnderLock {}

impl Release<Object> for UnderLock {
    type Context<'a> = std::cell::RefCell<MutexGuard<'a, Interpreter>>;

    fn release(object: Object, interpreter: &Self::Context<'_>) {
        interpreter.borrow_mut().live_objects -= 1;
        println!("released {} on the interpreter's thread", object.0);
    }
}

static INTERPRETER: Mutex<Interpreter> = Mutex::new(Interpreter { live_objects: 2 });
static GARBAGE: RefManager<Object, UnderLock> = RefManager::new();

fn main() {
    let main = thread::current();
    assert!(GARBAGE.set_wake_hook(move || main.unpark()));

    let kept = KeepAlive::new(&GARBAGE, [Object("weights"), Object("labels")]);
    thread::spawn(move || println!("a native thread uses {} objects, and exits", kept.len()));

    while INTERPRETER.lock().unwrap().live_objects > 0 {
        thread::park();
        GARBAGE.collect(INTERPRETER.lock().unwrap().into());
    }
}
