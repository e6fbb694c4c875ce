// A stand-in for NVIDIA's driver, and for the part of XLA that gives a handler its stream.
//
// It is compiled against cuda.h and XLA's c_api.h, so its functions and structs are theirs. A launch
// runs the kernel on the host: each thread of a block is a fibre, which yields at a barrier. Blocks
// and threads run in an order that `mock_order` picks, and every use of memory is checked.

#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <cuda.h>
#include <fenv.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "xla/ffi/api/c_api.h"

enum { DEVICES = 2, WARP = 32, MOST_THREADS = 128, STACK = 1 << 19, SHARED = 48 << 10, JUNK = 0x7b };

struct CUctx_st { unsigned long long id; };
struct CUstream_st { CUcontext context; };
struct CUmod_st { CUcontext context; long number; };
struct CUfunc_st { CUcontext context; void (*entry)(void **); };

// The tests set and read these.
XLA_FFI_Handler *mock_handler;
long (*mock_compile)(const char *ptx);
void *(*mock_find)(long module, const char *name);
char mock_failing[64], mock_log[4096], mock_fault[128];
int mock_status, mock_device, mock_major = 9, mock_order;
unsigned long long mock_resets;

static struct CUctx_st contexts[DEVICES] = {{1}, {2}};
static struct CUstream_st streams[DEVICES] = {{contexts}, {contexts + 1}};
static __thread CUcontext pushed[8];
static __thread int depth;

static void note(const char *text) {
  if (strlen(mock_log) + strlen(text) + 2 < sizeof mock_log) strcat(strcat(mock_log, text), " ");
}

#define ENTER note(__func__); if (!strcmp(mock_failing, __func__)) return mock_status
#define IN_CONTEXT ENTER; if (!depth) return CUDA_ERROR_INVALID_CONTEXT

CUresult cuInit(unsigned flags) { ENTER; return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *found) { ENTER; *found = stream->context; return 0; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { ENTER; *id = context->id + DEVICES * mock_resets; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { ENTER; pushed[depth++] = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { IN_CONTEXT; *context = pushed[--depth]; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; *device = pushed[depth - 1] - contexts; return 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { ENTER; snprintf(name, size, "Mock %d", device); return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  ENTER;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = mock_major;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = 0;
  else return CUDA_ERROR_INVALID_VALUE;
  return 0;
}

#define NAME(error) if (status == error) { *name = #error; return CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult status, const char **name) {
  NAME(CUDA_ERROR_NO_DEVICE) NAME(CUDA_ERROR_OUT_OF_MEMORY) NAME(CUDA_ERROR_INVALID_PTX)
  NAME(CUDA_ERROR_INVALID_CONTEXT) NAME(CUDA_ERROR_INVALID_HANDLE) NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
  *name = NULL;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char **text) {
  *text = *mock_fault ? mock_fault : NULL;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
  char *log = NULL;
  size_t size = 0;
  for (unsigned k = 0; k < count; k++) {
    if (options[k] == CU_JIT_ERROR_LOG_BUFFER) log = values[k];
    if (options[k] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) size = (size_t)values[k];
  }
  snprintf(log, size, "The compiler's log.");
  IN_CONTEXT;
  *module = malloc(sizeof **module);
  **module = (struct CUmod_st){pushed[depth - 1], mock_compile(image)};
  return (*module)->number ? CUDA_SUCCESS : CUDA_ERROR_INVALID_PTX;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT;
  *function = malloc(sizeof **function);
  **function = (struct CUfunc_st){module->context, mock_find(module->number, name)};
  return (*function)->entry ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

// The device.

typedef struct { char *data, *written; size_t size; int is_result, is_constant, is_changed; } Region;
enum Use { LOAD, CONSTANT_LOAD, STORE, ATOMIC };

static Region *regions, tile;
static long region_count;
static _Alignas(16) char shared[SHARED];
static struct { jmp_buf resume; int is_done, barriers; } fibres[MOST_THREADS];
static jmp_buf scheduler;
static int block, thread;
static CUfunction running;
static void **parameters;

static void yield(void) { if (!_setjmp(fibres[thread].resume)) _longjmp(scheduler, 1); }
static void resume(void) { if (!_setjmp(scheduler)) _longjmp(fibres[thread].resume, 1); }

static void fibre(void) {
  for (;;) {
    yield();
    running->entry(parameters);
    fibres[thread].is_done = 1;
  }
}

static void start_fibres(void) {
  static char *stacks;
  static ucontext_t context;
  stacks = stacks ? stacks : malloc((size_t)STACK * MOST_THREADS);
  for (thread = 0; thread < MOST_THREADS; thread++) {
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks + (size_t)STACK * thread, .ss_size = STACK};
    makecontext(&context, fibre, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

static void fault(const char *what) {
  snprintf(mock_fault, sizeof mock_fault, "%s, in thread %d of block %d", what, thread, block);
  _longjmp(scheduler, 1);
}

int mock_block(void) { return block; }
int mock_thread(void) { return thread; }

void mock_barrier(int mask) {
  if (mask != -1) fault("a barrier for part of a warp");
  fibres[thread].barriers++;
  yield();
}

// What each thread of the warp offers. A thread that runs ahead writes to the other row.
static int *exchange(int mask, int value) {
  static int rows[2][MOST_THREADS];
  int *row = rows[fibres[thread].barriers % 2];
  row[thread] = value;
  mock_barrier(mask);
  return row + thread - thread % WARP;
}

int mock_shuffle(int mask, int value, int member, int last) { return exchange(mask, value)[member & last]; }

int mock_any(int mask, int condition) {
  int *votes = exchange(mask, condition), found = 0;
  for (int k = 0; k < WARP; k++) found |= votes[k];
  return found & 1;  // the one bit that an i1 defines
}

void *mock_shared(long size) {
  if (size > SHARED) fault("too much shared memory");
  tile = (Region){.data = shared, .size = size};
  return shared;
}

// `start` is the pointer from which the kernel computed `address`.
void mock_check(char *start, char *address, long size, int use) {
  Region *region = start == shared ? &tile : NULL;
  for (long k = region_count; !region && k--;) region = regions[k].data == start ? regions + k : NULL;
  if (!region || address < start || address + size > start + region->size) fault("outside its buffer");
  if ((size_t)address % size) fault("misaligned");
  if (region == &tile) return;
  if (use >= STORE && !region->is_result) fault("a write to an operand");
  region->is_constant |= use == CONSTANT_LOAD;
  region->is_changed |= use >= STORE;
  if (region->is_constant && region->is_changed) fault("a cached load of what the launch writes");
  if (use != STORE) return;
  region->written = region->written ? region->written : calloc(region->size, 1);
  if (region->written[address - start]++) fault("a second write to one place");
}

static void run_block(int threads) {
  memset(shared, JUNK, tile.size);
  for (int k = 0; k < threads; k++) fibres[k].is_done = fibres[k].barriers = 0;
  for (int left = threads; left && !*mock_fault;) {
    for (int k = 0; k < threads && !*mock_fault; k++) {
      thread = mock_order ? threads - 1 - k : k;
      if (fibres[thread].is_done) continue;
      resume();
      left -= fibres[thread].is_done;
    }
  }
  for (int k = 0; k < threads && !*mock_fault; k++)
    if (fibres[k].barriers != fibres[k - k % WARP].barriers) strcpy(mock_fault, "a warp did not meet");
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned dynamic,
                        CUstream stream, void **given, void **extra) {
  IN_CONTEXT;
  if (stream != streams + mock_device) return CUDA_ERROR_INVALID_HANDLE;
  if (function->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
  if (pushed[depth - 1] != stream->context) return CUDA_ERROR_INVALID_CONTEXT;
  if (!blocks || blocks >> 31 || !threads || threads > MOST_THREADS || threads % WARP || dynamic ||
      extra || blocks_y != 1 || blocks_z != 1 || threads_y != 1 || threads_z != 1)
    return CUDA_ERROR_INVALID_VALUE;
  fenv_t environment;
  fegetenv(&environment);
  fesetenv(FE_DFL_ENV);  // A GPU keeps subnormal numbers, which XLA's threads flush.
  running = function, parameters = given;
  start_fibres();
  for (unsigned k = 0; k < blocks && !*mock_fault; k++) {
    block = mock_order ? blocks - 1 - k : k;
    run_block(threads);
  }
  fesetenv(&environment);
  for (Region *region = regions; region < regions + region_count; region++) {
    free(region->written);
    *region = (Region){.data = region->data, .size = region->size, .is_result = region->is_result};
  }
  return *mock_fault ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

// XLA's side.

static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *args) {
  args->stream = args->struct_size == XLA_FFI_Stream_Get_Args_STRUCT_SIZE ? streams + mock_device : NULL;
  return NULL;
}

static Region region_of(XLA_FFI_Buffer *buffer, int is_result) {
  XLA_FFI_DataType type = buffer->dtype;
  size_t size = type == XLA_FFI_DataType_F64 || type == XLA_FFI_DataType_S64   ? 8
                : type == XLA_FFI_DataType_F32 || type == XLA_FFI_DataType_S32 ? 4 : 1;
  for (int axis = 0; axis < buffer->rank; axis++) size *= buffer->dims[axis];
  return (Region){.data = buffer->data, .size = size, .is_result = is_result};
}

// The FFI target on the CPU. Like XLA on a GPU, it initialises and then executes.
XLA_FFI_Error *mock_target(XLA_FFI_CallFrame *given) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  if (given->extension_start && given->extension_start->type == XLA_FFI_Extension_Metadata)
    return mock_handler(given);
  pthread_mutex_lock(&lock);
  XLA_FFI_Api api = *given->api;
  XLA_FFI_CallFrame frame = *given;
  api.XLA_FFI_Stream_Get = get_stream;
  frame.api = &api;
  regions = calloc(frame.args.size + frame.rets.size, sizeof *regions);
  region_count = *mock_fault = 0;
  for (long k = 0; k < frame.args.size; k++) regions[region_count++] = region_of(frame.args.args[k], 0);
  for (long k = 0; k < frame.rets.size; k++) {
    Region result = regions[region_count++] = region_of(frame.rets.rets[k], 1);
    int is_base = 0;
    for (long j = 0; j < frame.args.size; j++) is_base |= regions[j].data == result.data;
    if (!is_base) memset(result.data, JUNK, result.size);
  }
  note("initialize");
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  XLA_FFI_Error *error = mock_handler(&frame);
  if (!error) {
    note("execute");
    frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
    error = mock_handler(&frame);
  }
  if (depth) note("unbalanced");
  free(regions);
  pthread_mutex_unlock(&lock);
  return error;
}

// What the handler tells XLA of itself.
unsigned mock_traits(void) {
  XLA_FFI_Metadata metadata = {.struct_size = XLA_FFI_Metadata_STRUCT_SIZE, .traits = -1};
  XLA_FFI_Metadata_Extension query = {{.type = XLA_FFI_Extension_Metadata}, &metadata};
  mock_handler(&(XLA_FFI_CallFrame){.extension_start = &query.extension_base});
  return metadata.traits;
}
