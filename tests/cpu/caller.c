// Calls one kernel with no TVM runtime. Each argument is a file: the type's code and bits, the
// rank and four extents as int64, and then the elements. The last one is for the result, which goes
// to stdout.
#include <stdio.h>
#include <stdlib.h>

#include <tvm/ffi/c_api.h>

typedef struct { void* barrier; int32_t tasks; } Group;
typedef int (*Task)(int, Group*, void*);
enum { CODE, BITS, RANK, EXTENTS, HEADER = 7, TASKS = 3, MOST_BYTES = 1 << 24 };

static int launch(Task task, void* closure, int wanted) {
  Group group = {NULL, TASKS};
  for (int number = 0; number < TASKS; ++number)
    if (task(number, &group, closure)) return -1;
  return 0;
}
static void* take(int type, int id, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}
static int give_back(int type, int id, void* memory) { free(memory); return 0; }

// TVM's loader would fill these in.
void *__TVMBackendParallelLaunch = launch, *__TVMBackendAllocWorkspace = take,
     *__TVMBackendFreeWorkspace = give_back;

int __tvm_ffi_kernel(void*, TVMFFIAny*, int32_t, TVMFFIAny*);

int main(int count, char** paths) {
  int64_t headers[count][HEADER];
  DLTensor tensors[count];
  TVMFFIAny arguments[count], result = {0};
  size_t bytes = 0;
  for (int n = 1; n < count; ++n) {
    FILE* file = fopen(paths[n], "rb");
    void* data = aligned_alloc(64, MOST_BYTES);
    if (fread(headers[n], sizeof(int64_t), HEADER, file) != HEADER) return 2;
    bytes = fread(data, 1, MOST_BYTES, file);
    DLDataType type = {headers[n][CODE], headers[n][BITS], 1};
    tensors[n] = (DLTensor){data, {kDLCPU, 0}, headers[n][RANK], type, headers[n] + EXTENTS};
    arguments[n] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[n]};
  }
  if (__tvm_ffi_kernel(NULL, arguments + 1, count - 1, &result)) return 1;
  return fwrite(tensors[count - 1].data, 1, bytes, stdout) != bytes;
}
