// A program that returns from `main` while its handler is running.

#include <poll.h>
#include <stdatomic.h>
#include <unistd.h>

#include "support.h"

static atomic_int begun, ended;

static void handle(void *user, fl_message *message) {
    (void)user;
    begun++;
    poll(NULL, 0, 100);
    fl_message_free(message);
    ended++;
}

// It stands for the destructor of something that the handler uses.
static void destroy(void) {
    int before = ended;
    poll(NULL, 0, 300);
    if (begun != before) {
        fputs("a handler ran during the program's own atexit function\n", stderr);
        _exit(1);
    }
}

void exiting(pair *p) {
    ASSERT(atexit(destroy) == 0);
    OK(fl_am_set_handler(p->owner, 1, handle, NULL, NULL));
    for (int n = 0; n < 100; n++) {
        OK(fl_am_send(p->endpoint, 1, NULL, 0, NULL, 0, 0, NULL, NULL));
    }
    while (begun == 0) {
        poll(NULL, 0, 1);
    }
}
