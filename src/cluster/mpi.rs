//! The [`Cluster`] over MPI.
//!
//! The user's program initialises and finalises MPI, but collectives run on the client's own
//! threads, and MPI must not be finalised under them. So this module has `MPI_Finalize` call
//! [`finalising`], which makes every client leave its job first.

use std::alloc::{Layout, handle_alloc_error};
use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::{fmt, ptr, thread};

use ebbtide_runtime_core::sync::{Mutex, Rank};
use ebbtide_runtime_core::{ensure, error};
use mpi::environment::{self, Threading};
use mpi::ffi;

use super::{Cluster, Job, Membership, ReduceOp};
use crate::{BoxError, DType, Future, HostArray, Result, ValueType};

/// The processes of an MPI communicator, for
/// [`ClientBuilder::cluster`](crate::ClientBuilder::cluster).
///
/// Your program initialises and finalises MPI itself, with `MPI_THREAD_MULTIPLE`. `MPI_Finalize`
/// first waits for every client to finish its collectives and leave the job. If it is called during
/// a panic, it aborts the job instead.
///
/// The client uses its own duplicate of the communicator, on which any error of MPI ends the job.
pub struct Mpi {
    communicator: ffi::MPI_Comm,
    rank: usize,
    size: usize,
    /// Whether a job has taken this cluster over. If not, its `Drop` has to tell the other
    /// processes.
    joined: bool,
}

// SAFETY: every constructor checks that MPI runs with `MPI_THREAD_MULTIPLE`, under which any thread
// may use a communicator.
unsafe impl Send for Mpi {}

/// The clients that [`finalising`] waits for. It is `None` until the first cluster is made, which
/// is when that callback is registered with MPI.
static MEMBERSHIPS: LazyLock<Mutex<Option<Vec<Membership>>>> =
    LazyLock::new(|| Mutex::new(Rank::Registry, None));

fn check(call: &str, code: c_int) -> Result<()> {
    ensure!(code == ffi::MPI_SUCCESS as c_int, Cluster, "{call} returned the error {code}");
    Ok(())
}

fn check_running() -> Result<()> {
    let running = environment::is_initialized() && !environment::is_finalized();
    ensure!(running, Unavailable, "MPI is not running; initialise it before making a cluster");
    ensure!(
        environment::threading_support() == Threading::Multiple,
        Unavailable,
        "collectives run on the client's threads, so initialise MPI with MPI_THREAD_MULTIPLE"
    );
    Ok(())
}

/// Makes every client leave its job, and waits until they have.
///
/// This is the delete callback of an attribute on `MPI_COMM_SELF`. The standard has `MPI_Finalize`
/// delete those attributes first of all, while the rest of MPI still works.
///
/// # Safety
/// MPI must be running, as it is whenever MPI itself calls this.
unsafe extern "C" fn finalising(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    let memberships = MEMBERSHIPS.lock().take().unwrap_or_default();
    // Every client starts to leave before any is waited for, because another process may be blocked
    // in a collective of any one of them.
    if thread::panicking()
        || Future::join(memberships.iter().map(Membership::leave)).wait().is_err()
    {
        // SAFETY: MPI is still running during this callback, so `MPI_COMM_WORLD` is valid.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
    }
    ffi::MPI_SUCCESS as c_int
}

impl Mpi {
    /// A cluster of all the processes, `MPI_COMM_WORLD`. Every process has to call this.
    pub fn world() -> Result<Self> {
        // SAFETY: the handle is a constant, and names a communicator while MPI is running.
        check_running().and_then(|()| unsafe { Self::duplicate(ffi::RSMPI_COMM_WORLD) })
    }

    /// A cluster of the processes of an intracommunicator, whose `handle` is the result of
    /// `MPI_Comm_c2f`. Each of those processes has to call this.
    ///
    /// # Safety
    /// `handle` must belong to a communicator that has not been freed.
    pub unsafe fn from_handle(handle: i32) -> Result<Self> {
        // SAFETY: `check_running` has found MPI running, and the caller promises that the
        // communicator has not been freed.
        check_running().and_then(|()| unsafe { Self::duplicate(ffi::RSMPI_Comm_f2c(handle)) })
    }

    /// Makes a cluster over a duplicate of `original`, so that its messages cannot mix with the
    /// program's own. The first call also registers [`finalising`].
    ///
    /// # Safety
    /// MPI must be running, and `original` must be a communicator that has not been freed.
    unsafe fn duplicate(original: ffi::MPI_Comm) -> Result<Self> {
        let mut communicator = original;
        let mut is_inter = 0;
        let mut rank = 0;
        let mut size = 0;
        let mut key = 0;
        // SAFETY: the caller promises that MPI is running and that `original` is valid. Each
        // pointer is to a local variable of the type that MPI writes there.
        unsafe {
            check("MPI_Comm_test_inter", ffi::MPI_Comm_test_inter(original, &mut is_inter))?;
            ensure!(is_inter == 0, InvalidArgument, "a cluster cannot be an intercommunicator");
            check("MPI_Comm_rank", ffi::MPI_Comm_rank(original, &mut rank))?;
            check("MPI_Comm_size", ffi::MPI_Comm_size(original, &mut size))?;
            check("MPI_Comm_dup", ffi::MPI_Comm_dup(original, &mut communicator))?;
            let cluster =
                Self { communicator, rank: rank as usize, size: size as usize, joined: false };
            let fatal = ffi::RSMPI_ERRORS_ARE_FATAL;
            check("MPI_Comm_set_errhandler", ffi::MPI_Comm_set_errhandler(communicator, fatal))?;

            let mut memberships = MEMBERSHIPS.lock();
            let is_first = memberships.is_none();
            memberships.get_or_insert_default();
            drop(memberships);
            if is_first {
                let copy = Some(not_copied as _);
                let none = ptr::null_mut();
                let made = ffi::MPI_Comm_create_keyval(copy, Some(finalising), &mut key, none);
                check("MPI_Comm_create_keyval", made)?;
                check(
                    "MPI_Comm_set_attr",
                    ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, none),
                )?;
            }
            Ok(cluster)
        }
    }
}

/// The attribute's copy callback. It keeps the attribute off duplicates of `MPI_COMM_SELF`, since
/// freeing one of those would otherwise run [`finalising`] too.
///
/// # Safety
/// `copied` must be valid for a write.
unsafe extern "C" fn not_copied(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI, the only caller, passes the address of an integer for the answer.
    unsafe { *copied = 0 };
    ffi::MPI_SUCCESS as c_int
}

fn datatype(dtype: DType) -> Result<ffi::MPI_Datatype> {
    // SAFETY: these extern statics are constants, which nothing writes.
    Ok(unsafe {
        match dtype {
            DType::I8 => ffi::RSMPI_INT8_T,
            DType::I16 => ffi::RSMPI_INT16_T,
            DType::I32 => ffi::RSMPI_INT32_T,
            DType::I64 => ffi::RSMPI_INT64_T,
            DType::U8 => ffi::RSMPI_UINT8_T,
            DType::U16 => ffi::RSMPI_UINT16_T,
            DType::U32 => ffi::RSMPI_UINT32_T,
            DType::U64 => ffi::RSMPI_UINT64_T,
            DType::F32 => ffi::RSMPI_FLOAT,
            DType::F64 => ffi::RSMPI_DOUBLE,
            _ => return Err(error!(Unsupported, "MPI cannot combine {dtype}")),
        }
    })
}

impl Cluster for Mpi {
    fn process_index(&self) -> usize {
        self.rank
    }

    fn process_count(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        check_running()?;
        if own.len().checked_mul(self.size) != Some(all.len()) {
            return Err("the result of an all-gather has the wrong length".into());
        }
        let count = own.len().try_into()?;
        let byte = datatype(DType::U8)?;
        let own = own.as_ptr().cast();
        let all = all.as_mut_ptr().cast();
        // SAFETY: MPI is running. `own` has `count` bytes, and `all` was checked above to have that
        // many for each process.
        let code =
            unsafe { ffi::MPI_Allgather(own, count, byte, all, count, byte, self.communicator) };
        Ok(check("MPI_Allgather", code)?)
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<(), BoxError> {
        check_running()?;
        let count = data.len().try_into()?;
        let byte = datatype(DType::U8)?;
        let root = root.try_into()?;
        // SAFETY: MPI is running, and `data` has `count` bytes, which are borrowed mutably.
        let code = unsafe {
            ffi::MPI_Bcast(data.as_mut_ptr().cast(), count, byte, root, self.communicator)
        };
        Ok(check("MPI_Bcast", code)?)
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, op: ReduceOp) -> Result<(), BoxError> {
        check_running()?;
        if !data.as_ptr().addr().is_multiple_of(dtype.alignment()) {
            return Err("the data of an all-reduce is not aligned".into());
        }
        let count = (data.len() / dtype.size()).try_into()?;
        let datatype = datatype(dtype)?;
        // The bindings lack `MPI_IN_PLACE`, which is a macro, so the input has to be a copy. The
        // processes have agreed on this transfer already, and the others cannot be told if the copy
        // fails. So that failure aborts this process, and `mpirun` then ends the job.
        let own = HostArray::from_bytes(ValueType::of::<u8>([data.len()])?, data);
        let own = own.unwrap_or_else(|_| handle_alloc_error(Layout::for_value(data)));
        let own = own.as_bytes().as_ptr().cast();
        let all = data.as_mut_ptr().cast();
        // SAFETY: MPI is running, and the extern statics are constants. The two buffers are
        // separate, and each holds `count` aligned elements.
        let code = unsafe {
            let op = match op {
                ReduceOp::Sum => ffi::RSMPI_SUM,
                ReduceOp::Product => ffi::RSMPI_PROD,
                ReduceOp::Min => ffi::RSMPI_MIN,
                ReduceOp::Max => ffi::RSMPI_MAX,
            };
            ffi::MPI_Allreduce(own, all, count, datatype, op, self.communicator)
        };
        Ok(check("MPI_Allreduce", code)?)
    }

    fn joining(&mut self, membership: Membership) {
        self.joined = true;
        if let Some(memberships) = &mut *MEMBERSHIPS.lock() {
            memberships.retain(|it| !it.has_left());
            memberships.push(membership);
        }
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if !self.joined && !environment::is_finalized() {
            // No client has used this cluster, but the other processes may be waiting for one to
            // join. Making a job and dropping it tells them that this process has left. The copy
            // that the job owns frees the communicator afterwards.
            drop(Job::new(Box::new(Self { joined: true, ..*self })));
        } else if !environment::is_finalized() {
            // SAFETY: MPI is running. This value owns the duplicate communicator, and no call can
            // be using it, since each borrows `self`.
            unsafe { ffi::MPI_Comm_free(&mut self.communicator) };
        }
    }
}

impl fmt::Debug for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mpi(process {} of {})", self.rank, self.size)
    }
}
