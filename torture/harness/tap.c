/* Preloaded, this stands between a process and libc's file operations, whatever language makes them.
 *
 * It is idle until `tap_attach` gives it a block of shared memory. It then runs the operations under one folder one
 * at a time, across threads and forks, and can record them, send SIGKILL after the Nth, or fail the Nth.
 * It is written for 64-bit glibc, where a function and its `64` twin are the same. */
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

/* These three have their counterparts in tap.py. */
enum kind { OPEN, CREATE, STAT, READ, WRITE, TRUNCATE, ALLOCATE, WRITEBACK, SYNC, CLOSE, MKDIR, RENAME, LINK, UNLINK,
            RMDIR, MARK };

struct control {
    int64_t kinds, count, at, victim, error, lasts, used, room;
    char folder[PATH_MAX];
    union { pthread_mutex_t turn; char turn_room[64]; };
    char record[];
};

struct entry { int64_t kind, inode, offset, length, path_size, target_size, data_size; };

struct operation {
    struct entry entry;
    char path[PATH_MAX], target[PATH_MAX];
    const struct iovec *data;
    int is_watched, is_counted;
};

static struct control *control;

#define REAL(name) ({ static __typeof__(name) *real; real ? real : (real = dlsym(RTLD_NEXT, #name)); })
#define TWIN(name, twin) __asm__(".globl " #twin "\n.set " #twin ", " #name);

void tap_prepare(struct control *block) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&block->turn, &kind);
}

void tap_attach(struct control *block) { control = block; }

static int is_on(void) { return control && control->kinds; }

static void take_turn(void) {
    if (pthread_mutex_lock(&control->turn) == EOWNERDEAD) pthread_mutex_consistent(&control->turn);
}

static void locate(char *found, int descriptor, const char *name) {
    ssize_t size = 0;
    if (!name || name[0] != '/') {
        char link[32] = "/proc/self/cwd";
        if (descriptor != AT_FDCWD) snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
        size = readlink(link, found, PATH_MAX - 1);
        if (size < 0) size = 0;
    }
    snprintf(found + size, PATH_MAX - size, "%s%s", size && name ? "/" : "", name ? name : "");
}

/* Whether the operation is to go ahead. It is on `name`, or without one on the descriptor itself. */
static int begin(struct operation *op, enum kind kind, int descriptor, const char *name) {
    op->is_watched = 0;
    if (!is_on()) return 1;
    int before = errno;
    locate(op->path, descriptor, name);
    errno = before;
    size_t size = strlen(control->folder);
    if (strncmp(op->path, control->folder, size) || (op->path[size] && op->path[size] != '/')) return 1;
    op->entry = (struct entry){kind};
    op->target[0] = 0, op->data = NULL, op->is_watched = 1;
    struct stat found;
    if (!name && !fstat(descriptor, &found)) op->entry.inode = found.st_ino;
    take_turn();
    op->is_counted = control->kinds >> kind & 1;
    if (!op->is_counted) return 1;
    control->count++;
    if (!control->error || control->count < control->at || (control->count > control->at && !control->lasts)) return 1;
    errno = control->error;
    return 0;
}

/* Past the end of the room, only `used` grows, which the reader notices. */
static void append(const void *data, int64_t size) {
    if (control->used + size <= control->room) memcpy(control->record + control->used, data, size);
    control->used += size;
}

static void record(struct operation *op) {
    struct entry *entry = &op->entry;
    entry->path_size = strlen(op->path), entry->target_size = strlen(op->target);
    append(entry, sizeof *entry);
    append(op->path, entry->path_size);
    append(op->target, entry->target_size);
    for (int64_t left = entry->data_size; left; op->data++) {
        int64_t size = (int64_t)op->data->iov_len < left ? (int64_t)op->data->iov_len : left;
        append(op->data->iov_base, size);
        left -= size;
    }
}

static long end(struct operation *op, long result) {
    if (!op->is_watched) return result;
    int error = errno;
    if (op->is_counted && control->room && result >= 0) record(op);
    if (op->is_counted && control->victim && control->count == control->at) kill(control->victim, SIGKILL);
    pthread_mutex_unlock(&control->turn);
    errno = error;
    return result;
}

void tap_mark(const char *what, int64_t number) {
    if (!is_on() || !control->room) return;
    struct operation op = {.entry = {.kind = MARK, .offset = number}};
    snprintf(op.path, PATH_MAX, "%s", what);
    take_turn();
    record(&op);
    pthread_mutex_unlock(&control->turn);
}

#define PLAIN(kind, descriptor, name, call) \
    struct operation op; \
    return end(&op, begin(&op, kind, descriptor, name) ? call : -1)

/* Opening. */

static long end_open(struct operation *op, int descriptor, int truncates) {
    struct stat found;
    if (op->is_watched && descriptor >= 0 && !fstat(descriptor, &found)) op->entry.inode = found.st_ino;
    op->entry.length = truncates;
    return end(op, descriptor);
}

int openat(int folder, const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    struct operation op;
    int goes = begin(&op, flags & (O_CREAT | O_TRUNC) ? CREATE : OPEN, folder, name);
    return end_open(&op, goes ? REAL(openat)(folder, name, flags, mode) : -1, !!(flags & O_TRUNC));
}

int open(const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return openat(AT_FDCWD, name, flags, mode);
}

FILE *fopen(const char *name, const char *mode) {
    struct operation op;
    FILE *file = begin(&op, mode[0] == 'r' ? OPEN : CREATE, AT_FDCWD, name) ? REAL(fopen)(name, mode) : NULL;
    end_open(&op, file ? fileno(file) : -1, mode[0] == 'w');
    return file;
}

DIR *opendir(const char *name) {
    struct operation op;
    DIR *folder = begin(&op, OPEN, AT_FDCWD, name) ? REAL(opendir)(name) : NULL;
    end(&op, folder ? 0 : -1);
    return folder;
}

/* Linux frees the descriptor even when `close` fails. */
int close(int descriptor) {
    struct operation op;
    int is_written = is_on() && (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY;
    if (!is_written) return REAL(close)(descriptor);
    int goes = begin(&op, CLOSE, descriptor, NULL), result = REAL(close)(descriptor);
    return end(&op, goes ? result : -1);
}

TWIN(openat, openat64) TWIN(open, open64) TWIN(fopen, fopen64)

/* Reading. */

int stat(const char *name, struct stat *found) { PLAIN(STAT, AT_FDCWD, name, REAL(stat)(name, found)); }
int lstat(const char *name, struct stat *found) { PLAIN(STAT, AT_FDCWD, name, REAL(lstat)(name, found)); }
ssize_t read(int file, void *into, size_t size) { PLAIN(READ, file, NULL, REAL(read)(file, into, size)); }

ssize_t pread(int file, void *into, size_t size, off_t offset) {
    PLAIN(READ, file, NULL, REAL(pread)(file, into, size, offset));
}

ssize_t preadv2(int file, const struct iovec *into, int count, off_t offset, int flags) {
    PLAIN(READ, file, NULL, REAL(preadv2)(file, into, count, offset, flags));
}

TWIN(stat, stat64) TWIN(lstat, lstat64) TWIN(pread, pread64) TWIN(preadv2, preadv64v2)

/* Writing. An offset of -1 stands for the descriptor's position. */

static long end_write(struct operation *op, int file, const struct iovec *data, off_t offset, ssize_t written) {
    if (op->is_watched && written >= 0) {
        op->entry.offset = offset < 0 ? lseek(file, 0, SEEK_CUR) - written : offset;
        op->entry.length = op->entry.data_size = written, op->data = data;
    }
    return end(op, written);
}

#define WRITING(data, offset, call) \
    struct operation op; \
    return end_write(&op, file, data, offset, begin(&op, WRITE, file, NULL) ? call : -1)

ssize_t write(int file, const void *data, size_t size) {
    struct iovec piece = {(void *)data, size};
    WRITING(&piece, -1, REAL(write)(file, data, size));
}

ssize_t pwrite(int file, const void *data, size_t size, off_t offset) {
    struct iovec piece = {(void *)data, size};
    WRITING(&piece, offset, REAL(pwrite)(file, data, size, offset));
}

ssize_t writev(int file, const struct iovec *data, int count) { WRITING(data, -1, REAL(writev)(file, data, count)); }

ssize_t pwritev(int file, const struct iovec *data, int count, off_t offset) {
    WRITING(data, offset, REAL(pwritev)(file, data, count, offset));
}

ssize_t pwritev2(int file, const struct iovec *data, int count, off_t offset, int flags) {
    WRITING(data, offset, REAL(pwritev2)(file, data, count, offset, flags));
}

int ftruncate(int file, off_t size) {
    struct operation op;
    int goes = begin(&op, TRUNCATE, file, NULL);
    op.entry.length = size;
    return end(&op, goes ? REAL(ftruncate)(file, size) : -1);
}

int fallocate(int file, int mode, off_t offset, off_t size) {
    struct operation op;
    int goes = begin(&op, ALLOCATE, file, NULL);
    op.entry.length = mode & FALLOC_FL_KEEP_SIZE ? 0 : offset + size;
    return end(&op, goes ? REAL(fallocate)(file, mode, offset, size) : -1);
}

int sync_file_range(int file, off_t offset, off_t size, unsigned flags) {
    PLAIN(WRITEBACK, file, NULL, REAL(sync_file_range)(file, offset, size, flags));
}

int fsync(int file) { PLAIN(SYNC, file, NULL, REAL(fsync)(file)); }
int fdatasync(int file) { PLAIN(SYNC, file, NULL, REAL(fdatasync)(file)); }

TWIN(pwrite, pwrite64) TWIN(pwritev, pwritev64) TWIN(pwritev2, pwritev64v2) TWIN(ftruncate, ftruncate64)
TWIN(fallocate, fallocate64)

/* Names. */

int mkdirat(int folder, const char *name, mode_t mode) {
    PLAIN(MKDIR, folder, name, REAL(mkdirat)(folder, name, mode));
}

int unlinkat(int folder, const char *name, int flags) {
    PLAIN(flags & AT_REMOVEDIR ? RMDIR : UNLINK, folder, name, REAL(unlinkat)(folder, name, flags));
}

int renameat(int folder, const char *name, int to_folder, const char *to_name) {
    struct operation op;
    int goes = begin(&op, RENAME, folder, name);
    if (op.is_watched) locate(op.target, to_folder, to_name);
    return end(&op, goes ? REAL(renameat)(folder, name, to_folder, to_name) : -1);
}

int linkat(int folder, const char *name, int to_folder, const char *to_name, int flags) {
    struct operation op;
    int goes = begin(&op, LINK, folder, name);
    if (op.is_watched) locate(op.target, to_folder, to_name);
    return end(&op, goes ? REAL(linkat)(folder, name, to_folder, to_name, flags) : -1);
}

int mkdir(const char *name, mode_t mode) { return mkdirat(AT_FDCWD, name, mode); }
int unlink(const char *name) { return unlinkat(AT_FDCWD, name, 0); }
int rmdir(const char *name) { return unlinkat(AT_FDCWD, name, AT_REMOVEDIR); }
int rename(const char *name, const char *to_name) { return renameat(AT_FDCWD, name, AT_FDCWD, to_name); }
int link(const char *name, const char *to_name) { return linkat(AT_FDCWD, name, AT_FDCWD, to_name, 0); }
