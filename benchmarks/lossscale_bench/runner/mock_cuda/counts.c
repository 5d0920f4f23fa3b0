// The totals of one process, and a log of its launches. worker/counters/mock_driver.py reads both.
#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "mock_cuda.h"

static const char *KINDS[NKINDS] = {"kernels", "library", "collectives", "h2d",    "d2h",          "d2d",
                                    "peer",    "memsets", "syncs",       "graphs", "conditionals", "loops"};

typedef struct {
  Work work;  // Its bytes are a sum.
  size_t count;
} Total;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *totals;  // A search tree of Total, by kind and name.
// True except for the last, which ends a loop.
static char predicates[64] = "111111111111111111111111111111111111111111111111111111111111110";
static size_t predicate_index[MAX_DEVICES];  // By device, so that replicas agree whichever reads first.
static int tracing;
static FILE *launch_log;  // NULL unless a log is being recorded.
static char *log_text;
static size_t log_size;

__attribute__((constructor)) static void read_environment(void) {
  tracing = getenv("LOSSSCALE_STAND_IN_TRACE") != NULL;
}

int call_stub(const char *name, int result) {
  if (tracing) fprintf(stderr, "mock CUDA: stub %s\n", name);
  return result;
}

static int compare_work(const void *left, const void *right) {
  const Work *a = left, *b = right;
  return a->kind != b->kind ? (int)a->kind - (int)b->kind : strcmp(a->name, b->name);
}

void count_work(Work work) {
  work.name = work.name ?: "";
  if (tracing) fprintf(stderr, "mock CUDA: %s %zu %s\n", KINDS[work.kind], work.bytes, work.name);
  pthread_mutex_lock(&lock);
  Total **entry = tfind(&work, &totals, compare_work);
  if (!entry) {
    Total *total = malloc(sizeof *total);
    *total = (Total){{work.kind, work.name}};
    entry = tsearch(total, &totals, compare_work);
  }
  (*entry)->count++;
  (*entry)->work.bytes += work.bytes;
  if (launch_log) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);  // The profiler's clock.
    fprintf(launch_log, "%s\t%ld\t%lld\t%s\n", KINDS[work.kind], syscall(SYS_gettid),
            now.tv_sec * 1000000000LL + now.tv_nsec, work.name);
  }
  pthread_mutex_unlock(&lock);
}

// No kernel runs, so the values that the host reads are synthetic. One byte is a predicate, and gets the device's next
// one. Four bytes are a length, a branch's index or a number, and 1 is valid as each.
void write_synthetic_value(void *host, size_t bytes, int device) {
  pthread_mutex_lock(&lock);
  if (bytes == 1) *(char *)host = predicates[predicate_index[device]++ % strlen(predicates)] - '0';
  if (bytes == 4) memcpy(host, &(int){1}, 4);
  pthread_mutex_unlock(&lock);
}

void mock_set_predicates(const char *digits) {
  pthread_mutex_lock(&lock);
  snprintf(predicates, sizeof predicates, "%s", digits);
  memset(predicate_index, 0, sizeof predicate_index);
  pthread_mutex_unlock(&lock);
}

void mock_reset(void) {
  pthread_mutex_lock(&lock);
  tdestroy(totals, free);
  totals = NULL;
  memset(predicate_index, 0, sizeof predicate_index);
  pthread_mutex_unlock(&lock);
}

static void print_total(const void *node, VISIT visit, void *out) {
  const Total *t = *(Total *const *)node;
  if (visit == postorder || visit == leaf)
    fprintf(out, "%s\t%zu\t%zu\t%s\n", KINDS[t->work.kind], t->count, t->work.bytes, t->work.name);
}

// Lines of kind, count, bytes and name, valid until the next call. Every kind has at least one.
const char *mock_format_totals(void) {
  static char *text;
  size_t size;
  pthread_mutex_lock(&lock);
  free(text);
  FILE *out = open_memstream(&text, &size);
  for (int kind = 0; kind < NKINDS; kind++) fprintf(out, "%s\t0\t0\t\n", KINDS[kind]);
  twalk_r(totals, print_total, out);
  fclose(out);
  pthread_mutex_unlock(&lock);
  return text;
}

void mock_start_log(void) {
  pthread_mutex_lock(&lock);
  free(log_text);
  launch_log = open_memstream(&log_text, &log_size);
  pthread_mutex_unlock(&lock);
}

// Lines of kind, thread id, nanoseconds and name, valid until the next log starts.
const char *mock_stop_log(void) {
  pthread_mutex_lock(&lock);
  fclose(launch_log);
  launch_log = NULL;
  pthread_mutex_unlock(&lock);
  return log_text;
}
