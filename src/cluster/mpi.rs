//! The cluster over MPI.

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

/// The processes of an MPI communicator, for [`ClientBuilder::cluster`](crate::ClientBuilder::cluster).
///
/// The program initialises and finalises MPI itself, with `MPI_THREAD_MULTIPLE`. Finalising first lets
/// every client finish its collectives and leave; during a panic it aborts the job instead. The client
/// has a duplicate of the communicator, on which any error of MPI ends the job.
pub struct Mpi {
    communicator: ffi::MPI_Comm,
    rank: usize,
    size: usize,
    joined: bool,
}

// SAFETY: under `MPI_THREAD_MULTIPLE`, any thread may use a communicator.
unsafe impl Send for Mpi {}

/// The clients that finalising waits for, or none until it has been told to.
static MEMBERS: LazyLock<Mutex<Option<Vec<Membership>>>> =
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

/// `MPI_Finalize` deletes the attributes of `MPI_COMM_SELF` first, while all of MPI still works.
unsafe extern "C" fn finalising(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
) -> c_int {
    let members = MEMBERS.lock().take().unwrap_or_default();
    // All start before any is waited for: another process may be in a collective of any of them.
    if thread::panicking() || Future::join(members.iter().map(Membership::leave)).wait().is_err() {
        // SAFETY: MPI is still running.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
    }
    ffi::MPI_SUCCESS as c_int
}

impl Mpi {
    /// All the processes of the job. Each of them has to call this.
    pub fn world() -> Result<Self> {
        // SAFETY: the handle is a constant, and names a communicator while MPI is running.
        check_running().and_then(|()| unsafe { Self::duplicate(ffi::RSMPI_COMM_WORLD) })
    }

    /// The processes of an intracommunicator, given as `MPI_Comm_c2f` gives it. Each of them has to
    /// call this.
    ///
    /// # Safety
    /// The handle is of a live communicator.
    pub unsafe fn from_handle(handle: i32) -> Result<Self> {
        // SAFETY: the caller's promise.
        check_running().and_then(|()| unsafe { Self::duplicate(ffi::RSMPI_Comm_f2c(handle)) })
    }

    /// # Safety
    /// MPI is running, and `original` is live.
    unsafe fn duplicate(original: ffi::MPI_Comm) -> Result<Self> {
        let mut communicator = original;
        let [mut is_inter, mut rank, mut size, mut key] = [0; 4];
        // SAFETY: the caller's promise, and each pointer is to a value of the right type.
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

            let mut members = MEMBERS.lock();
            let is_first = members.is_none();
            members.get_or_insert_default();
            drop(members);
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

/// Keeps the attribute off duplicates of `MPI_COMM_SELF`.
unsafe extern "C" fn not_copied(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes the address of an integer.
    unsafe { *copied = 0 };
    ffi::MPI_SUCCESS as c_int
}

fn datatype(dtype: DType) -> Result<ffi::MPI_Datatype> {
    // SAFETY: they are constants.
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
        // SAFETY: the buffers have these lengths.
        let code =
            unsafe { ffi::MPI_Allgather(own, count, byte, all, count, byte, self.communicator) };
        Ok(check("MPI_Allgather", code)?)
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<(), BoxError> {
        check_running()?;
        let count = data.len().try_into()?;
        let byte = datatype(DType::U8)?;
        let root = root.try_into()?;
        // SAFETY: the buffer has this length.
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
        // `MPI_IN_PLACE` is a macro, which the bindings lack. The others cannot be told any more of a
        // failure to make this copy, so that ends the process, and with it the job.
        let own = HostArray::from_bytes(ValueType::of::<u8>([data.len()])?, data);
        let own = own.unwrap_or_else(|_| handle_alloc_error(Layout::for_value(data)));
        let own = own.as_bytes().as_ptr().cast();
        let all = data.as_mut_ptr().cast();
        // SAFETY: the operations are constants, and both buffers hold `count` aligned elements.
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
        if let Some(members) = &mut *MEMBERS.lock() {
            members.retain(|it| !it.has_left());
            members.push(membership);
        }
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if !self.joined && !environment::is_finalized() {
            // The others may be waiting for its client. A job that is dropped tells them.
            drop(Job::new(Box::new(Self { joined: true, ..*self })));
        } else if !environment::is_finalized() {
            // SAFETY: the duplicate is ours, and no call is using it.
            unsafe { ffi::MPI_Comm_free(&mut self.communicator) };
        }
    }
}

impl fmt::Debug for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mpi(process {} of {})", self.rank, self.size)
    }
}
