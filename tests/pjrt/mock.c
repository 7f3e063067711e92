// XLA's CPU plugin, changed as the macros say. It has no extensions, and it has send and recv: an
// execution sends its first argument's 16 bytes on channel 1, and receives its output on channel 2.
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
  PJRT_CallbackError error_maker = make_error;
  // The device asks before it has sent, as a real one may.
  for (size_t i = 0; i < given.num_recv_ops; i++) {
    PJRT_RecvCallbackInfo recv = given.recv_callbacks[0][i];
    if (recv.channel_id == 2) recv.recv_callback(&stream, recv.user_arg);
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
