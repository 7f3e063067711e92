// A mock plugin that forwards to XLA's CPU plugin, whose path is the macro REAL. The macro CHANGE
// is a statement with which a test alters the mock's table, `ours`.
//
// The mock has no extensions. Unlike the real plugin it has send and recv: an execution sends the
// 16 bytes of its first argument on channel 1, and receives its output on channel 2. It also
// receives on channel 3 if that has a callback, and drops what it gets.
#include <dlfcn.h>
#include <pjrt_c_api.h>
#include <string.h>

#define CALL(function, ...)                                                       \
  ({                                                                              \
    function##_Args made = {.struct_size = sizeof(function##_Args), __VA_ARGS__}; \
    real->function(&made);                                                        \
    made;                                                                         \
  })

enum { SIZE = 16 };

struct PJRT_CopyToDeviceStream {
  char bytes[SIZE];
  int destroyed;
};

static const PJRT_Api* real;
static PJRT_Api ours;

static void leave(void* data, void* argument) {}

static PJRT_Error* make_error(PJRT_Error_Code code, const char* message, size_t size) {
  return (PJRT_Error*)&ours;
}

static PJRT_Error* total_bytes(PJRT_CopyToDeviceStream_TotalBytes_Args* args) {
  args->total_bytes = SIZE;
  return NULL;
}

static PJRT_Error* add_chunk(PJRT_CopyToDeviceStream_AddChunk_Args* args) {
  memcpy(args->stream->bytes, args->chunk->data, SIZE);
  args->chunk->deleter(args->chunk->data, args->chunk->deleter_arg);
  return NULL;
}

static PJRT_Error* destroy_stream(PJRT_CopyToDeviceStream_Destroy_Args* args) {
  args->stream->destroyed++;
  return NULL;
}

static char* bytes_of(PJRT_Buffer* buffer) {
  PJRT_Event* ready = CALL(PJRT_Buffer_ReadyEvent, .buffer = buffer).event;
  CALL(PJRT_Event_Await, .event = ready);
  CALL(PJRT_Event_Destroy, .event = ready);
  return (char*)CALL(PJRT_Buffer_UnsafePointer, .buffer = buffer).buffer_pointer;
}

static PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  PJRT_ExecuteOptions given = *args->options;
  PJRT_CopyToDeviceStream stream = {.bytes = "never delivered"};
  PJRT_CopyToDeviceStream unused = {0};
  PJRT_CallbackError error_maker = make_error;
  // The device asks before it has sent, as a real one may.
  for (size_t i = 0; i < given.num_recv_ops; i++) {
    PJRT_RecvCallbackInfo recv = given.recv_callbacks[0][i];
    if (recv.channel_id == 2) recv.recv_callback(&stream, recv.user_arg);
    if (recv.channel_id == 3) recv.recv_callback(&unused, recv.user_arg);
  }
  for (size_t i = 0; i < given.num_send_ops; i++) {
    PJRT_SendCallbackInfo send = given.send_callbacks[0][i];
    for (int half = 0; half < 2 && send.channel_id == 1; half++) {
      PJRT_Chunk chunk = {bytes_of(args->argument_lists[0][0]) + half * SIZE / 2, SIZE / 2, leave};
      send.send_callback(&chunk, &error_maker, SIZE, half == 1, send.user_arg);
    }
  }
  // A device would wait for ever on a stream that nobody answers.
  if (given.num_recv_ops > 0 && stream.destroyed != 1) __builtin_trap();
  args->options->num_send_ops = args->options->num_recv_ops = 0;
  PJRT_Error* error = real->PJRT_LoadedExecutable_Execute(args);
  if (!error && stream.destroyed) memcpy(bytes_of(args->output_lists[0][0]), stream.bytes, SIZE);
  return error;
}

// Returns a real error, by calling XLA with arguments that are too short.
static PJRT_Error* fail(void* args) {
  PJRT_Plugin_Attributes_Args empty = {0};
  return real->PJRT_Plugin_Attributes(&empty);
}

static int references;

static PJRT_Error* increase(PJRT_Buffer_IncreaseExternalReferenceCount_Args* args) {
  references++;
  return real->PJRT_Buffer_IncreaseExternalReferenceCount(args);
}

static PJRT_Error* decrease(PJRT_Buffer_DecreaseExternalReferenceCount_Args* args) {
  references--;
  return real->PJRT_Buffer_DecreaseExternalReferenceCount(args);
}

static PJRT_Error* count_references(PJRT_Device_MemoryStats_Args* args) {
  args->bytes_in_use = references;
  return NULL;
}

static PJRT_Error* copy_elsewhere(PJRT_Buffer_CopyToMemory_Args* args) {
  if (CALL(PJRT_Buffer_Memory, .buffer = args->buffer).memory == args->dst_memory) __builtin_trap();
  return real->PJRT_Buffer_CopyToMemory(args);
}

static PJRT_Error* upload_only(PJRT_Client_BufferFromHostBuffer_Args* args) {
  if (args->host_buffer_semantics >= PJRT_HostBufferSemantics_kImmutableZeroCopy) return fail(args);
  return real->PJRT_Client_BufferFromHostBuffer(args);
}

// Enforces rules of the header that XLA's CPU plugin lets a host break, and counts external
// references.
static void be_strict(void) {
  ours.PJRT_Buffer_IncreaseExternalReferenceCount = increase;
  ours.PJRT_Buffer_DecreaseExternalReferenceCount = decrease;
  ours.PJRT_Device_MemoryStats = count_references;
  ours.PJRT_Buffer_CopyToMemory = copy_elsewhere;
  ours.PJRT_Client_BufferFromHostBuffer = upload_only;
}

static PJRT_Error* unpinned_output(PJRT_Executable_OutputMemoryKinds_Args* args) {
  static const char* const kind = "unpinned_host";
  static const size_t size = 13;
  args->num_outputs = 1;
  args->memory_kinds = &kind;
  args->memory_kind_sizes = &size;
  return NULL;
}

static PJRT_Error* other_version(PJRT_Client_PlatformVersion_Args* args) {
  args->platform_version = "built\ntoday";
  args->platform_version_size = 11;
  return NULL;
}

static struct Ffi {
  PJRT_Extension_Base base;
  void *register_type, *add_user_data;
  PJRT_Error* (*register_handler)(size_t* words);
} real_ffi, old_ffi;

// Accepts only the arguments of version 2, whose fourth word says that the handler is typed. It
// passes them on without that word, as later versions want.
static PJRT_Error* register_in_version_2(size_t* words) {
  if (words[0] < 60 || (int)words[3] != 1) return fail(words);
  size_t newer[7] = {sizeof newer, words[1], words[2], words[4], words[5], words[6], words[7]};
  return real_ffi.register_handler(newer);
}

static void use_ffi_version_2(void) {
  PJRT_Extension_Base* extension = real->extension_start;
  while (extension->type != PJRT_Extension_Type_FFI) extension = extension->next;
  old_ffi = real_ffi = *(struct Ffi*)extension;
  old_ffi.register_handler = register_in_version_2;
  ours.extension_start = &old_ffi.base;
}

const PJRT_Api* GetPjrtApi(void) {
  if (real) return &ours;
  real = ((const PJRT_Api* (*)(void))dlsym(dlopen(REAL, RTLD_LAZY), "GetPjrtApi"))();
  ours = *real;
  ours.extension_start = NULL;
  ours.PJRT_LoadedExecutable_Execute = execute;
  ours.PJRT_CopyToDeviceStream_TotalBytes = total_bytes;
  ours.PJRT_CopyToDeviceStream_AddChunk = add_chunk;
  ours.PJRT_CopyToDeviceStream_Destroy = destroy_stream;
  CHANGE;
  return &ours;
}
