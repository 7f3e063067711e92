//! Allocating, and moving buffers to make room: defragmenting a space, and spilling to the host.
//!
//! | File | Job |
//! |---|---|
//! | `decide` | Chooses what to do about a shortage, as a pure function |
//! | `candidates` | Takes a snapshot of the buffers that could move |
//! | `pending_move` | Moves one buffer to another block |
//! | `spill` | Chooses buffers to spill, and moves them to the host and back |
//! | `compact` | Defragments |
//! | `make_room` | Gathers the facts of a shortage, and carries out what `decide` chooses |
//! | `allocate` | Allocates and restores buffers, trying again while moves or waits help |
//!
//! Each file uses only those in the rows above it.
//!
//! Note [A move is a read]: a buffer moves only when all its writes have completed. The copy is
//! recorded as a read of the buffer, like a read by the host, and runs on a transfer stream,
//! which waits for no other stream. Only when the copy has succeeded does the buffer take the new
//! block, under its lock, and only if it has not been written, exported or deleted meanwhile. The
//! old block is freed with all the buffer's uses. So a move that fails, is interrupted or loses a
//! race changes nothing, and one that succeeds changes only the address: never the order of uses,
//! the version or the marks.
//!
//! Note [The move lock]: one thread of a client moves buffers at a time, and threads get the lock
//! in the order in which they asked. The holder waits for nothing but its own copies. When other
//! work is in the way, it releases the lock, waits, and starts again. So a wait for the lock never
//! depends on the user's work. A command whose buffers have been restored is issued before the lock
//! is released, so two commands cannot spill each other's buffers for ever.

mod allocate;
mod candidates;
mod compact;
mod decide;
mod make_room;
mod pending_move;
mod spill;

pub(crate) use self::decide::Situation;
