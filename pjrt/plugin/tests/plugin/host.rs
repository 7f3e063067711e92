//! A minimal host, which calls the linked plugin's table. It leaks what it makes.

use std::slice;

use ebbtide_pjrt_plugin::GetPjrtApi;
use ebbtide_pjrt_sys::{self as sys, Arguments, Buffer_Type, Error_Code, Handle, init};

/// The code and the message of a PJRT error.
pub(crate) type Failure = (Error_Code, String);
pub(crate) type Buffer = Handle<sys::Buffer>;

/// Calls a function of the table, and returns its arguments with their outputs.
///
/// # Safety
/// The arguments must keep the function's contract.
pub(crate) unsafe fn call<A>(mut args: A) -> Result<A, Failure>
where
    A: Arguments<Function = sys::Function<A>>,
{
    // SAFETY: the table is whole, and the caller vouches for the arguments. The error is destroyed
    // after its message has been copied.
    unsafe {
        let api = &*GetPjrtApi();
        let error = A::function(api).unwrap()(&mut args);
        if error.is_null() {
            return Ok(args);
        }
        let mut coded = init!(sys::Error_GetCode { error });
        api.Error_GetCode.unwrap()(&mut coded);
        let mut said = init!(sys::Error_Message { error });
        api.Error_Message.unwrap()(&mut said);
        let message = slice::from_raw_parts(said.message, said.message_size).to_vec();
        api.Error_Destroy.unwrap()(&mut init!(sys::Error_Destroy { error }));
        Err((coded.code, String::from_utf8(message).unwrap()))
    }
}

/// `pjrt!(Name { fields })` is [`call`] with those arguments.
macro_rules! pjrt {
    ($name:ident $fields:tt) => {
        $crate::host::call(ebbtide_pjrt_sys::init!(ebbtide_pjrt_sys::$name $fields))
    };
}
pub(crate) use pjrt;

/// A client on the CPU. Its methods take only handles that it has made.
pub(crate) struct Host {
    pub(crate) client: Handle<sys::Client>,
    pub(crate) device: Handle<sys::Device>,
}

/// What an execution gives.
pub(crate) struct Execution {
    pub(crate) outputs: [Buffer; 2],
    pub(crate) end: Handle<sys::Event>,
}

impl Host {
    pub(crate) fn new() -> Result<Self, Failure> {
        let option = init!(sys::NamedValue {
            name: "platform".as_ptr(),
            name_size: 8,
            value: sys::NamedValue_Union { string_value: "cpu".as_ptr() },
            value_size: 3,
        });
        // SAFETY: the option is a text, and outlives the call.
        unsafe {
            let client = pjrt!(Client_Create { create_options: &option, num_options: 1 })?.client;
            Ok(Self { client, device: pjrt!(Client_LookupDevice { client })?.device })
        }
    }

    /// Uploads an array of `u32`.
    ///
    /// # Safety
    /// The strides must lead from `first` to readable elements.
    pub(crate) unsafe fn put_strided(
        &self,
        first: *const u32,
        dims: &[i64],
        strides: &[i64],
    ) -> Result<Buffer, Failure> {
        // SAFETY: the caller vouches for the elements, and the lists outlive the call.
        let made = unsafe {
            pjrt!(Client_BufferFromHostBuffer {
                client: self.client,
                device: self.device,
                data: first.cast(),
                r#type: Buffer_Type::U32,
                dims: dims.as_ptr(),
                num_dims: dims.len(),
                byte_strides: strides.as_ptr(),
                num_byte_strides: strides.len(),
            })
        };
        Ok(made?.buffer)
    }

    pub(crate) fn put(&self, values: &[u32]) -> Result<Buffer, Failure> {
        // SAFETY: the slice has that many elements.
        unsafe { self.put_strided(values.as_ptr(), &[values.len() as i64], &[]) }
    }

    /// Makes a token.
    pub(crate) fn token(&self) -> Result<Buffer, Failure> {
        let Self { client, device } = *self;
        // SAFETY: a token has no data.
        let made = unsafe {
            pjrt!(Client_BufferFromHostBuffer { client, device, r#type: Buffer_Type::TOKEN })
        };
        Ok(made?.buffer)
    }

    pub(crate) fn read(&self, src: Buffer) -> Result<Vec<u32>, Failure> {
        // SAFETY: the vector has the size that the plugin asks for, and the transfer is awaited.
        unsafe {
            let dst_size = pjrt!(Buffer_ToHostBuffer { src })?.dst_size;
            let mut values = vec![0u32; dst_size / 4];
            let dst = values.as_mut_ptr().cast();
            pjrt!(Event_Await { event: pjrt!(Buffer_ToHostBuffer { src, dst, dst_size })?.event })?;
            Ok(values)
        }
    }

    pub(crate) fn compile(&self, code: &[u8]) -> Result<Handle<sys::LoadedExecutable>, Failure> {
        let program = init!(sys::Program {
            code: code.as_ptr().cast_mut(),
            code_size: code.len(),
            format: "mlir".as_ptr(),
            format_size: 4,
        });
        // SAFETY: the program outlives the call.
        Ok(unsafe { pjrt!(Client_Compile { client: self.client, program: &program }) }?.executable)
    }

    /// Starts an executable that has at most two outputs.
    ///
    /// # Safety
    /// The options must be valid, and their callbacks stay so until the execution has ended.
    pub(crate) unsafe fn execute(
        &self,
        executable: Handle<sys::LoadedExecutable>,
        arguments: &[Buffer],
        mut options: sys::ExecuteOptions,
    ) -> Result<Execution, Failure> {
        let mut made = Execution { outputs: [Handle::NULL; 2], end: Handle::NULL };
        let argument_lists = [arguments.as_ptr()];
        let output_lists = [made.outputs.as_mut_ptr()];
        // SAFETY: the caller vouches for the options, and the lists outlive the call.
        unsafe {
            pjrt!(LoadedExecutable_Execute {
                executable,
                options: &mut options,
                argument_lists: argument_lists.as_ptr(),
                num_devices: 1,
                num_args: arguments.len(),
                output_lists: output_lists.as_ptr(),
                device_complete_events: &raw mut made.end,
            })
        }?;
        Ok(made)
    }
}
