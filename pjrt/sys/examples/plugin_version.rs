//! Prints the API version and the attributes of the PJRT plugin whose path is the first argument.

use std::error::Error;
use std::slice;

use ebbtide_pjrt_sys::{self as sys, Arguments, NamedValue_Type};
use libloading::Library;

/// Calls a function of the plugin, and returns its arguments with the outputs filled in.
///
/// # Safety
/// `api` must be a loaded plugin's table, and `args` must be valid for their function.
unsafe fn call<A>(api: *const sys::Api, mut args: A) -> Result<A, String>
where
    A: Arguments<Function = sys::Function<A>>,
{
    // SAFETY: the caller promises a live table and valid arguments.
    let error = unsafe { A::function(api).ok_or(format!("there is no {}", A::NAME))?(&mut args) };
    // A program that went on would read the error's message, and then destroy the error.
    if error.is_null() { Ok(args) } else { Err(format!("{} failed", A::NAME)) }
}

/// # Safety
/// Unless `len` is 0, `first` must point to `len` values that are never freed.
unsafe fn list<T>(first: *const T, len: usize) -> &'static [T] {
    // SAFETY: the caller promises that the values exist for ever.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(first, len) } }
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("give the path of a PJRT plugin")?;
    // SAFETY: the user vouches that the library is a plugin. It is never unloaded, so its table and
    // its attributes stay valid. Each attribute's type says which member of its union is in use.
    unsafe {
        let library = Box::leak(Box::new(Library::new(&path)?));
        let api = library.get::<sys::GetPjrtApi>("GetPjrtApi")?();
        let version = (*api).pjrt_api_version;
        println!("PJRT C API {}.{}", version.major_version, version.minor_version);

        call(api, sys::Plugin_Initialize::new())?;
        let found = call(api, sys::Plugin_Attributes::new())?;
        for attribute in list(found.attributes, found.num_attributes) {
            let sys::NamedValue { value, value_size, .. } = *attribute;
            let shown = match attribute.r#type {
                NamedValue_Type::kString => {
                    String::from_utf8_lossy(list(value.string_value, value_size)).into_owned()
                }
                NamedValue_Type::kInt64 => value.int64_value.to_string(),
                NamedValue_Type::kInt64List => {
                    format!("{:?}", list(value.int64_array_value, value_size))
                }
                NamedValue_Type::kFloat => value.float_value.to_string(),
                NamedValue_Type::kBool => value.bool_value.to_string(),
                other => format!("a value of {other:?}"),
            };
            let name = String::from_utf8_lossy(list(attribute.name, attribute.name_size));
            println!("{name} = {shown}");
        }
    }
    Ok(())
}
