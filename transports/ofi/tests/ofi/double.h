// What the two test doubles share. Each is a libfabric.so.1 over another, whose path is REAL.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define real(name) ((typeof(&name))dlsym(dlopen(REAL, RTLD_NOW | RTLD_DEEPBIND), #name))

// Each table is the real one but for some functions. The originals are kept here.
static struct { struct fi_ops_fabric fabric; struct fi_ops_domain domain; struct fi_ops_mr mr;
                struct fi_ops ep, domain_fid; struct fi_ops_msg msg; struct fi_ops_rma rma;
                struct fi_ops_ep options; struct fi_ops_cq cq; struct fi_ops_eq eq;
                struct fi_ops_av av; } original, ours;
#define PATCH(pointer, table, changes)                      \
    do {                                                    \
        if (!original.table.size) {                         \
            original.table = ours.table = *(pointer);       \
            changes;                                        \
        }                                                   \
        (pointer) = &ours.table;                            \
    } while (0)

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void *of_cuda(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name); }

int fi_param_get(void *provider, const char *name, void *value) { return real(fi_param_get)(provider, name, value); }
void fi_freeparams(struct fi_param *params) { real(fi_freeparams)(params); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return real(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { real(fi_freeinfo)(info); }
const char *fi_strerror(int code) { return real(fi_strerror)(code); }
uint32_t fi_version(void) { return real(fi_version)(); }
