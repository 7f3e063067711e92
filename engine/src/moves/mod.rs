//! Moving buffers: defragmenting, and spilling to the host.
//!
//! Note [A move is a read]: a buffer moves only when its last write has completed. The copy is a
//! read of it like the host's, on the transfer stream, which waits for no other stream. Only when
//! that has succeeded does the buffer take the new block, under its lock, and only if it has not been
//! written, exported or deleted meanwhile. The old block is freed with all the buffer's uses. So a
//! move that fails, is interrupted or loses a race changes nothing, and one that succeeds changes only
//! the address: never the hazards, the version or the failure mark.
//!
//! Note [The turn]: one thread of a client moves buffers at a time, and threads get the turn in the
//! order that they asked. Its holder waits for nothing but its own copies. When other work is in the
//! way it gives the turn up, waits, and starts again. So a wait for the turn never depends on the
//! user's work. A command whose buffers have been brought back is issued before the turn ends, so two
//! commands cannot spill each other's buffers for ever.

mod allocate;
mod candidates;
mod compact;
mod decide;
mod make_room;
mod pending_move;
mod spill;
