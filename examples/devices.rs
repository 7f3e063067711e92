//! Lists the devices of every platform, or of the platforms that are named as arguments. For a
//! platform that is unavailable, it says why.
//!
//! Run it as `cargo run --example devices -- [PLATFORM]...`.

use ebbtide::{Bytes, Client, ClientBuilder};

fn main() -> ebbtide::Result<()> {
    let named: Vec<_> = std::env::args().skip(1).collect();
    // "gpu" is only another name for one of the other platforms.
    let all = ClientBuilder::PLATFORMS.iter().filter(|&&name| name != "gpu");
    for name in if named.is_empty() { all.map(|&it| it.to_owned()).collect() } else { named } {
        match Client::builder().platform(&name).build() {
            Err(error) => eprintln!("{name}: {error}"),
            Ok(client) => {
                for device in client.devices() {
                    let memory = Bytes(device.memory_stats()?.bytes_limit);
                    println!(
                        "{device}  {}, {memory}, {}",
                        device.device_kind(),
                        client.platform_version()
                    );
                }
            }
        }
    }
    Ok(())
}
