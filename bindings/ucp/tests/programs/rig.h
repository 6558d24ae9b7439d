// Two processes, each with a worker and an endpoint to the other, and memory of the kind under test.
#pragma once

#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition)                                                                    \
    do {                                                                                    \
        if (!(condition)) {                                                                 \
            fprintf(stderr, "%s:%d: rank %d: %s\n", __FILE__, __LINE__, rank, #condition);  \
            _exit(1);                                                                       \
        }                                                                                   \
    } while (0)
#define OK(call) CHECK((call) == UCS_OK)
#define UNTIL(condition) \
    while (!(condition)) progress()
#define COUNT(array) (sizeof(array) / sizeof *(array))

// The client's part of a request.
struct slot {
    int is_initialised;
    int uses;
};

static int rank, peer_socket, on_gpu, slots_made, slots_cleaned;
static pid_t child;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static ucs_status_t ep_status;
static const ucp_request_param_t PLAIN = {0};

static void progress(void) {
    if (!ucp_worker_progress(worker)) sched_yield();
}

static ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

// Gives the peer some bytes, and returns its own, which last until the next call.
static void *exchange(const void *bytes, size_t len) {
    static _Alignas(8) char theirs[8192];
    CHECK(send(peer_socket, bytes, len, 0) == (ssize_t)len);
    ssize_t got;
    UNTIL((got = recv(peer_socket, theirs, sizeof theirs, MSG_DONTWAIT)) >= 0);
    CHECK(got > 0);
    return theirs;
}

static void barrier(void) { exchange("", 1); }

#define CUDA(name, ...) CHECK(((int (*)())dlsym(RTLD_DEFAULT, #name))(__VA_ARGS__) == 0)

static void start_gpu(void) {
    void *gpu;
    CHECK(dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL));
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &gpu, 0);
    CUDA(cuCtxSetCurrent, gpu);
}

static void store(void *to, const void *from, size_t len) {
    if (!on_gpu) {
        memcpy(to, from, len);
    } else if (len) {
        CUDA(cuMemcpyHtoD_v2, to, from, len);
        CUDA(cuCtxSynchronize);
    }
}

static void load(void *to, const void *from, size_t len) {
    if (!on_gpu) memcpy(to, from, len);
    else if (len) CUDA(cuMemcpyDtoH_v2, to, from, len);
}

static char pattern(size_t index, int seed) { return seed ? index * 131 + index / 251 + seed : 0; }

static void fill(char *buffer, size_t len, int seed) {
    char *bytes = malloc(len + 1);
    for (size_t i = 0; i < len; i++) bytes[i] = pattern(i, seed);
    store(buffer, bytes, len);
    free(bytes);
}

// Whether the buffer has the pattern's bytes from `start` on. The pattern of seed 0 is zeros.
static int holds(const char *buffer, size_t len, int seed, size_t start) {
    char *bytes = malloc(len + 1);
    load(bytes, buffer, len);
    size_t i = 0;
    while (i < len && bytes[i] == pattern(start + i, seed)) i++;
    free(bytes);
    return i == len;
}

static char *allocate(size_t len, int seed) {
    char *buffer;
    if (on_gpu) CUDA(cuMemAlloc_v2, &buffer, len + 1);
    else buffer = malloc(len + 1);
    fill(buffer, len, seed);
    return buffer;
}

static void init_slot(void *request) {
    *(struct slot *)request = (struct slot){.is_initialised = 1};
    slots_made++;
}

static void clean_slot(void *request) { slots_cleaned += ((struct slot *)request)->is_initialised; }

static void note_failure(void *status, ucp_ep_h, ucs_status_t failure) {
    *(ucs_status_t *)status = failure;
}

static ucp_worker_h make_worker(void) {
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_MULTI};
    ucp_worker_h made;
    OK(ucp_worker_create(context, &params, &made));
    return made;
}

static ucp_ep_h make_ep(ucp_ep_params_t params, ucs_status_t *failure) {
    if (failure) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler = (ucp_err_handler_t){note_failure, failure};
    }
    ucp_ep_h made;
    OK(ucp_ep_create(worker, &params, &made));
    return made;
}

// Offers the peer this worker, and makes an endpoint to the one that it offers.
static ucp_ep_h meet(ucp_worker_h offered, ucs_status_t *failure) {
    ucp_address_t *address;
    size_t len;
    OK(ucp_worker_get_address(offered, &address, &len));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = exchange(address, len)};
    ucp_worker_release_address(offered, address);
    return make_ep(params, failure);
}

static void set_up(int handles_errors) {
    if (on_gpu) start_gpu();
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 |
                    UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP,
        .request_size = sizeof(struct slot),
        .request_init = init_slot,
        .request_cleanup = clean_slot,
    };
    OK(ucp_init(&params, NULL, &context));
    worker = make_worker();
    ep = meet(worker, handles_errors ? &ep_status : NULL);
}

static void tear_down(void) {
    if (ep) OK(finish(ucp_ep_close_nbx(ep, &PLAIN)));
    if (peer_socket >= 0) barrier();
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    CHECK(slots_cleaned == slots_made);
}
