/* Copies, hashes and searches many megabytes in one call, without the GIL. kernel.py says what it does. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define CHECKSUM_SIZE 16
/* A chunk of up to this size stays in a core's cache. */
#define CACHED (1 << 19)
/* Fewer bytes than this are not worth streaming. */
#define STREAMED_FROM (1 << 12)

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

typedef struct {
    uint64_t low, high;
} Checksum;

/* XXH3_128bits of the xxhash package. */
typedef Checksum (*Hash)(const void *, size_t);

typedef struct {
    Py_buffer target, source;
    Py_ssize_t position, chunk, width;
    unsigned long long positive, negative;
    unsigned char *checksums;
} Job;

/* A float's bits are ordered as its magnitude is: as signed numbers for positive floats, as unsigned for negative. */
#define SEARCH(bits)                                                                            \
    VECTORIZED static int search##bits(const char *data, Py_ssize_t size, const Job *job) {     \
        int##bits##_t positive = 0;                                                             \
        uint##bits##_t negative = 0, value;                                                     \
        for (Py_ssize_t at = 0; at < size / (bits / 8); at++) {                                 \
            memcpy(&value, data + at * (bits / 8), bits / 8);                                   \
            positive = (int##bits##_t)value > positive ? (int##bits##_t)value : positive;       \
            negative = value > negative ? value : negative;                                     \
        }                                                                                       \
        return (uint64_t)positive >= job->positive || negative >= job->negative;                \
    }
SEARCH(16)
SEARCH(32)
SEARCH(64)

static int search(const char *data, Py_ssize_t size, const Job *job) {
    switch (job->width) {
    case 2:
        return search16(data, size, job);
    case 4:
        return search32(data, size, job);
    case 8:
        return search64(data, size, job);
    default:
        return 0;
    }
}

/* Stores that go past the cache need not read the target first. Returns where the copy can be read fastest, which
   is `near` if there is one: the source may change, and what is hashed must be what was stored. */
static const char *copy(char *target, const char *source, Py_ssize_t size, char *near) {
    Py_ssize_t at = 0;
#ifdef __SSE2__
    if (size >= STREAMED_FROM) {
        at = -(uintptr_t)target % 64;
        memcpy(target, source, at);
        if (near)
            memcpy(near, target, at);
        for (; at + 64 <= size; at += 64) {
            __builtin_prefetch(source + at + 2048);
            for (int part = 0; part < 64; part += 16) {
                __m128i value = _mm_loadu_si128((const __m128i *)(source + at + part));
                _mm_stream_si128((__m128i *)(target + at + part), value);
                if (near)
                    _mm_storeu_si128((__m128i *)(near + at + part), value);
            }
        }
        _mm_sfence();
    }
#endif
    memcpy(target + at, source + at, size - at);
    return at && near ? (char *)memcpy(near + at, target + at, size - at) - at : target;
}

static Py_ssize_t count_checksums(const Job *job) {
    if (!job->chunk || !job->target.len)
        return 0;
    return (job->position % job->chunk + job->target.len - 1) / job->chunk + 1;
}

static int work(const Job *job, Hash hash, char *near) {
    unsigned char *checksums = job->checksums;
    int has_diverged = 0;
    for (Py_ssize_t at = 0, size; at < job->target.len; at += size) {
        char *target = (char *)job->target.buf + at;
        const char *data = target;
        size = job->target.len - at;
        if (job->chunk && size > job->chunk - (job->position % job->chunk + at) % job->chunk)
            size = job->chunk - (job->position % job->chunk + at) % job->chunk;
        if (job->source.obj)
            data = copy(target, (char *)job->source.buf + at, size, job->chunk && size <= CACHED ? near : NULL);
        if (job->chunk) {
            Checksum checksum = hash(data, size);
            for (int byte = 0; byte < 8; byte++) {
                checksums[byte] = checksum.high >> (56 - 8 * byte);
                checksums[8 + byte] = checksum.low >> (56 - 8 * byte);
            }
            checksums += CHECKSUM_SIZE;
        }
        has_diverged = has_diverged || search(data, size, job);
    }
    return has_diverged;
}

/* Reading a mapped file raises SIGBUS if the file is cut short meanwhile, or its disk fails. While any call reads
   from memory that may be such a file, the signal ends that call and not the process. */
static _Thread_local sigjmp_buf *escape;
static struct sigaction previous;
static int guards;

static void on_bus_error(int number) {
    if (escape)
        siglongjmp(*escape, 1);
    sigaction(number, &previous, NULL);
    raise(number);
}

/* Called with the GIL. */
static void guard(int change) {
    struct sigaction ours = {.sa_handler = on_bus_error};
    if (change > 0 && !guards++)
        sigaction(SIGBUS, &ours, &previous);
    if (change < 0 && !--guards)
        sigaction(SIGBUS, &previous, NULL);
}

/* Whether a search has found anything, or -1 after a bus error. */
static int work_all(const Job *jobs, Py_ssize_t count, Hash hash, char *near) {
    sigjmp_buf back;
    volatile int outcome = 0;
    if (sigsetjmp(back, 1))
        outcome = -1;
    else {
        escape = &back;
        for (Py_ssize_t at = 0; at < count; at++)
            outcome |= work(&jobs[at], hash, near);
    }
    escape = NULL;
    return outcome;
}

static int parse(PyObject *item, Job *job) {
    PyObject *target, *source;
    if (!PyArg_Parse(item, "(OOnn(nKK))", &target, &source, &job->position, &job->chunk, &job->width, &job->positive,
                     &job->negative))
        return -1;
    if (PyObject_GetBuffer(target, &job->target, source == Py_None ? PyBUF_SIMPLE : PyBUF_WRITABLE))
        return -1;
    if (source != Py_None && PyObject_GetBuffer(source, &job->source, PyBUF_SIMPLE))
        return -1;
    if (job->position < 0 || job->chunk < 0 || (job->source.obj && job->source.len != job->target.len)) {
        PyErr_SetString(PyExc_ValueError, "A job has a negative number, or a source of another length.");
        return -1;
    }
    return 0;
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    PyObject *items, *checksums = NULL, *result = NULL;
    unsigned long long hash;
    Py_ssize_t count;
    int outcome, is_hashing = 0, is_guarded = 0;
    if (!PyArg_ParseTuple(arguments, "O!K", &PyList_Type, &items, &hash))
        return NULL;
    Job *jobs = PyMem_Calloc((count = PyList_Size(items)) + 1, sizeof(Job));
    if (!jobs)
        return PyErr_NoMemory();
    if (!(checksums = PyList_New(count)))
        goto done;
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *item = PyList_GetItem(items, at), *own;
        if (!item || parse(item, &jobs[at]))
            goto done;
        if (!(own = PyBytes_FromStringAndSize(NULL, count_checksums(&jobs[at]) * CHECKSUM_SIZE)))
            goto done;
        PyList_SetItem(checksums, at, own);
        jobs[at].checksums = (unsigned char *)PyBytes_AsString(own);
        is_hashing |= jobs[at].chunk && jobs[at].source.obj;
        is_guarded |= jobs[at].source.readonly;
    }
    guard(is_guarded);
    Py_BEGIN_ALLOW_THREADS
    char *near = is_hashing ? malloc(CACHED) : NULL;
    outcome = work_all(jobs, count, (Hash)(uintptr_t)hash, near);
    free(near);
    Py_END_ALLOW_THREADS
    guard(-is_guarded);
    if (outcome < 0)
        PyErr_SetString(PyExc_OSError, "A mapped file could not be read.");
    else
        result = Py_BuildValue("OO", checksums, outcome ? Py_True : Py_False);
done:
    for (Py_ssize_t at = 0; at < count; at++) {
        PyBuffer_Release(&jobs[at].target);
        PyBuffer_Release(&jobs[at].source);
    }
    PyMem_Free(jobs);
    Py_XDECREF(checksums);
    return result;
}

static PyMethodDef methods[] = {{"run", run, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
