//! Moving buffers: defragmenting and spilling.
