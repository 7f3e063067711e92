//! Plays the part of a host: starts a client through the C API, and sees it through a hook.

use ebbtide::{Client, ClientBuilder, Result};
use ebbtide_pjrt_plugin::{GetPjrtApi, Hooks, set_hooks};
use ebbtide_pjrt_sys::{Client_Create, Client_Destroy, Error_Destroy, Error_Message, init};

struct ListDevices;

impl Hooks for ListDevices {
    fn build(&self, builder: ClientBuilder) -> Result<Client> {
        let client = builder.build()?;
        for device in client.devices() {
            println!("the host gets {device} ({})", device.device_kind());
        }
        Ok(client)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    set_hooks(ListDevices)?;
    // SAFETY: the table is this crate's own, and has every function. The error is destroyed after
    // its message has been copied, and each object is destroyed once.
    unsafe {
        let api = &*GetPjrtApi();
        let mut create = init!(Client_Create {});
        let error = api.Client_Create.unwrap()(&mut create);
        if !error.is_null() {
            let mut said = init!(Error_Message { error });
            api.Error_Message.unwrap()(&mut said);
            let message = std::slice::from_raw_parts(said.message, said.message_size).to_vec();
            api.Error_Destroy.unwrap()(&mut init!(Error_Destroy { error }));
            return Err(String::from_utf8(message)?.into());
        }
        api.Client_Destroy.unwrap()(&mut init!(Client_Destroy { client: create.client }));
    }
    Ok(())
}
