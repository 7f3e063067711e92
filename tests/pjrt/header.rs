//! Compares the declarations of `ebbtide-pjrt-sys` with the C headers.
//!
//! Each fact about a declaration becomes a static assertion, which the C compiler then checks.
//! PJRT's header comes with the plugin. XLA's FFI header comes with jaxlib, whose `include` folder
//! the variable `XLA_FFI_INCLUDE` must name.

use std::collections::BTreeSet;
use std::env;
use std::mem::offset_of;
use std::path::PathBuf;

use ebbtide::Result;
use ebbtide_pjrt_sys::layout::{self, Field, Item, Kind};
use ebbtide_pjrt_sys::{self as sys, Arguments, ffi_extension, init};

use crate::support::{cc, client, plugin_include};

/// A C header, with our declarations of its contents.
struct Header {
    path: PathBuf,
    /// What each of its names starts with.
    prefix: &'static str,
    items: Vec<&'static Item>,
}

fn pjrt() -> Header {
    let items = layout::PJRT.iter().copied().flatten().collect();
    Header { path: plugin_include().join("pjrt_c_api.h"), prefix: "PJRT_", items }
}

fn xla_ffi() -> Header {
    let folder = env::var_os("XLA_FFI_INCLUDE")
        .expect("set XLA_FFI_INCLUDE to the folder jaxlib/include of an installed jaxlib");
    let path = std::path::absolute(folder).unwrap().join("xla/ffi/api/c_api.h");
    assert!(path.is_file(), "XLA_FFI_INCLUDE is wrong: there is no {}", path.display());
    Header { path, prefix: "XLA_FFI_", items: layout::XLA_FFI.iter().collect() }
}

impl Header {
    fn item(&self, name: &str) -> Option<&'static Item> {
        self.items.iter().copied().find(|it| it.name == name)
    }

    fn c_name(&self, item: &Item) -> String {
        let suffix = if matches!(item.kind, Kind::Arguments(_)) { "_Args" } else { "" };
        format!("{}{}{suffix}", self.prefix, item.name)
    }

    /// The name in C of one of an enum's values.
    fn c_value(&self, item: &Item, value: &str) -> String {
        // The values of these two enums leave out the end of the enum's name.
        let stem = match (self.prefix, item.name) {
            ("PJRT_", "NamedValue_Type") => "NamedValue",
            ("XLA_FFI_", "Extension_Type") => "Extension",
            (_, name) => name,
        };
        format!("{}{stem}_{value}", self.prefix)
    }

    /// Spells a Rust type in C, with no `const`, and with `void` for bytes.
    fn c_type(&self, rust: &str) -> String {
        let rust: String = rust.split_whitespace().collect();
        let pointer = |target| format!("__typeof__({})*", self.c_type(target));
        if let Some(target) = rust.strip_prefix("*const").or(rust.strip_prefix("*mut")) {
            return pointer(target);
        }
        if let Some((outer, inner)) = rust.strip_suffix('>').and_then(|it| it.split_once('<')) {
            return match outer {
                "Option" => self.c_type(inner),
                "Handle" => pointer(inner),
                "Function" => format!("{}Error* (*)({})", self.prefix, pointer(inner)),
                "VoidFunction" | "Deleter" => format!("void (*)({})", pointer(inner)),
                _ => panic!("{rust} has no spelling in C"),
            };
        }
        let primitive = match &*rust {
            "" | "u8" => "void",
            "Handle" => "void*",
            "DataDeleter" => "void (*)(void*, void*)",
            "bool" => "bool",
            "f32" => "float",
            "i32" => "int32_t",
            "i64" => "int64_t",
            "isize" => "intptr_t",
            "u32" => "uint32_t",
            "u64" => "uint64_t",
            "usize" => "size_t",
            name => {
                let item = self.item(name).unwrap_or_else(|| panic!("{name} is not declared"));
                let Kind::Callback { parameters, result } = item.kind else {
                    return self.c_name(item);
                };
                let parameters: Vec<_> = parameters.iter().map(|it| self.c_type(it)).collect();
                return format!("{} (*)({})", self.c_type(result), parameters.join(", "));
            }
        };
        primitive.to_owned()
    }

    /// The members of a field that is a union.
    fn union_members(&self, field: &Field) -> Option<&'static [Field]> {
        match self.item(field.rust_type)?.kind {
            Kind::Union(members) => Some(members),
            _ => None,
        }
    }

    /// Adds the C conditions that hold if `field` of the struct `owner` is declared rightly.
    fn add_field(&self, owner: &str, field: &Field, offset: usize, conditions: &mut Vec<String>) {
        if let Some(members) = self.union_members(field) {
            return members.iter().for_each(|it| self.add_field(owner, it, offset, conditions));
        }
        // Only a table's functions start with a capital, and in C they have the prefix too.
        let prefix = if field.name.starts_with(char::is_uppercase) { self.prefix } else { "" };
        let name = format!("{prefix}{}", field.name.trim_start_matches("r#"));
        let value = format!("(({owner}*)0)->{name}");
        conditions.push(format!("offsetof({owner}, {name}) == {offset}"));
        conditions.push(format!("sizeof({value}) == {}", field.size));
        if field.rust_type != "Undeclared" {
            let ours = self.c_type(field.rust_type);
            conditions.push(format!("__builtin_types_compatible_p(__typeof__({value}), {ours})"));
        }
    }

    /// The C conditions that hold if every declaration is right. Unions and callbacks are checked
    /// through the fields that have their types.
    fn conditions(&self) -> Vec<String> {
        let mut conditions = Vec::new();
        for item in &self.items {
            let name = self.c_name(item);
            match item.kind {
                Kind::Opaque | Kind::Union(_) | Kind::Callback { .. } => continue,
                Kind::Enumeration(values) => {
                    for (value, number) in values {
                        conditions.push(format!("{} == {number}", self.c_value(item, value)));
                    }
                }
                Kind::Arguments(fields) | Kind::Struct(fields) => {
                    for field in fields {
                        self.add_field(&name, field, field.offset, &mut conditions);
                    }
                }
            }
            conditions.push(format!("sizeof({name}) == {}", item.size));
        }
        conditions
    }

    /// The compiler's complaints about those of the `conditions` that do not hold.
    fn disproved(&self, conditions: &[String]) -> String {
        // Our types do not tell `char*` from `void*`, and a handle is never `const`. So the two
        // macros remove those differences from the header, once the system's headers are in.
        let mut source = format!(
            "#include <assert.h>\n#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>\n\
             #define const\n#define char void\n#include {:?}\n",
            self.path
        );
        for condition in conditions {
            source += &format!("_Static_assert({condition}, \"false: {condition}\");\n");
        }
        let output = cc(&source, &["-fsyntax-only", "-w"], tempfile::tempdir().unwrap().path());
        let complaints = String::from_utf8_lossy(&output.stderr).into_owned();
        assert_eq!(output.status.success(), complaints.is_empty(), "{output:?}");
        complaints
    }

    /// The header's code, with its macros expanded and its comments removed.
    fn code(&self) -> String {
        let source = format!("#include {:?}\n", self.path);
        let output = cc(&source, &["-E", "-P"], tempfile::tempdir().unwrap().path());
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The types, functions and enum values that the header has and we lack.
    fn missing_names(&self) -> BTreeSet<String> {
        let code = self.code();
        let words = code.split(|it: char| !it.is_alphanumeric() && it != '_');
        let names = words.filter(|it| it.starts_with(self.prefix) && !it.ends_with("_STRUCT_SIZE"));
        let mut missing: BTreeSet<_> = names.map(str::to_owned).collect();
        for item in &self.items {
            missing.remove(&self.c_name(item));
            match item.kind {
                Kind::Enumeration(values) => {
                    values
                        .iter()
                        .for_each(|(value, _)| _ = missing.remove(&self.c_value(item, value)));
                }
                Kind::Struct(functions) if item.name == "Api" => {
                    for function in functions {
                        missing.remove(&format!("{}{}", self.prefix, function.name));
                    }
                }
                _ => {}
            }
        }
        missing
    }

    /// The structs that have more or fewer fields in the header than we declare. A small field can
    /// hide in padding, where no size or offset would show that it is missing.
    fn structs_with_other_fields(&self) -> Vec<String> {
        let code = self.code();
        let mut differing = Vec::new();
        for item in &self.items {
            let (Kind::Arguments(fields) | Kind::Struct(fields)) = item.kind else { continue };
            let name = self.c_name(item);
            let (_, rest) = code.split_once(&format!("struct {name} {{")).expect(&name);
            let mut depth = 1;
            let body = rest.chars().take_while(|&it| {
                depth += i32::from(it == '{') - i32::from(it == '}');
                depth > 0
            });
            // Each field ends with a semicolon, and so does each member of a union.
            let members = fields.iter().filter_map(|it| self.union_members(it)).flatten();
            if body.filter(|&it| it == ';').count() != fields.len() + members.count() {
                differing.push(name);
            }
        }
        differing
    }
}

#[test]
fn every_struct_and_function_lies_where_the_header_says() {
    let header = pjrt();
    let mut conditions = header.conditions();
    conditions.push(format!("PJRT_API_MAJOR == {}", sys::API_MAJOR));
    conditions.push(format!("PJRT_API_MINOR == {}", sys::API_MINOR));
    assert_eq!(header.disproved(&conditions), "");
    let wrong = "sizeof(PJRT_Chunk) == 1";
    assert!(header.disproved(&[wrong.to_owned()]).contains(&format!("false: {wrong}")));
}

#[test]
fn the_header_has_nothing_that_is_not_declared() {
    let mut header = pjrt();
    assert_eq!(header.missing_names(), BTreeSet::new());
    assert_eq!(header.structs_with_other_fields(), [""; 0]);
    header.items.retain(|it| it.name != "Client_DmaMap");
    assert_eq!(header.missing_names(), ["PJRT_Client_DmaMap_Args".to_owned()].into());
}

#[test]
fn the_structs_of_xlas_ffi_lie_where_its_header_says() {
    let header = xla_ffi();
    assert_eq!(header.disproved(&header.conditions()), "");
    assert_eq!(header.structs_with_other_fields(), [""; 0]);
}

/// The size that XLA wants for a function's arguments, which it states when it is given too few.
///
/// # Safety
/// `api` must be the table of XLA's plugin, and `function` must belong to that plugin.
unsafe fn wanted_size<A: Default>(api: *const sys::Api, function: sys::Function<A>) -> usize {
    let mut args = A::default();
    // SAFETY: all arguments start with their size, and XLA reads no further if that is too small.
    // The message is copied before its error is destroyed.
    let message = unsafe {
        (&raw mut args).cast::<usize>().write(size_of::<usize>());
        let error = function(&mut args);
        assert!(!error.is_null());
        let mut said = init!(sys::Error_Message { error });
        sys::Error_Message::function(api).unwrap()(&mut said);
        let message = std::slice::from_raw_parts(said.message, said.message_size).to_vec();
        sys::Error_Destroy::function(api).unwrap()(&mut init!(sys::Error_Destroy { error }));
        String::from_utf8(message).unwrap()
    };
    let (_, rest) = message.split_once("expected ").expect(&message);
    rest.split(|it: char| !it.is_ascii_digit()).find_map(|it| it.parse().ok()).expect(&message)
}

/// No header of this extension is at hand, so the plugin itself is asked.
#[test]
fn the_ffi_extensions_arguments_have_the_sizes_that_the_plugin_wants() -> Result<()> {
    use ffi_extension::{Extension, Register_Handler, Type_Register, UserData_Add};

    let api = client()?.device(0)?.native_handle("PJRT_Api")? as *const sys::Api;
    // SAFETY: the table and its extensions live as long as the process. XLA has the FFI extension,
    // whose size is checked before it is read.
    unsafe {
        let mut node = (*api).extension_start;
        while node.as_ref().expect("there is no FFI extension").r#type != sys::Extension_Type::FFI {
            node = (*node).next;
        }
        assert_eq!((*node).struct_size, size_of::<Extension>());
        let extension = *node.cast::<Extension>();
        assert_eq!(wanted_size(api, extension.type_register.unwrap()), size_of::<Type_Register>());
        assert_eq!(
            wanted_size(api, extension.user_data_add.unwrap()),
            offset_of!(UserData_Add, user_data.deleter)
        );
        assert_eq!(
            wanted_size(api, extension.register_handler.unwrap()),
            offset_of!(Register_Handler, traits) + size_of::<u32>()
        );
    }
    Ok(())
}
