/* Enough of libcuda.so.1 to show GPUs on a machine that has none. It runs no kernel.

   STAND_IN_GPUS sets their number (one by default), and STAND_IN_EXCLUSIVE puts them in exclusive-process mode.
   A real driver reads CUDA_VISIBLE_DEVICES once, when it is started. This one is started with its process, as if
   something had used CUDA already, so a test that hides the GPUs from its own process fails here as it would there. */
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NO_DEVICE = 100, COMPUTE_MODE = 20, EXCLUSIVE_PROCESS = 3 };

static int gpus;

__attribute__((constructor)) static void start(void) {
    const char *number = getenv("STAND_IN_GPUS"), *visible = getenv("CUDA_VISIBLE_DEVICES");
    gpus = number ? atoi(number) : 1;
    if (visible && strlen(visible) == 0) gpus = 0;
}

static int answer(int *place, int value) {
    *place = value;
    return SUCCESS;
}

int cuInit(unsigned flags) { return gpus ? SUCCESS : NO_DEVICE; }
int cuDriverGetVersion(int *version) { return answer(version, 12080); }
int cuDeviceGetCount(int *count) { return answer(count, gpus); }
int cuDeviceGet(int *handle, int ordinal) { return answer(handle, ordinal); }

int cuDeviceGetAttribute(int *value, int attribute, int handle) {
    return answer(value, attribute == COMPUTE_MODE && getenv("STAND_IN_EXCLUSIVE") ? EXCLUSIVE_PROCESS : 0);
}

int cuDeviceGetName(char *name, int room, int handle) {
    strncpy(name, "Stand-in", room);
    return SUCCESS;
}
