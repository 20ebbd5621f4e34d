// Preloaded into epweave to make one step of a write go wrong. $FAULT_AT names the step. It fails
// with the errno in $FAULT_ERRNO; or "# theirs" is first appended to the file $FAULT_APPEND; or
// else the process is killed there. $FAULT_NO_TMPFILE imitates a file system without unnamed files.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int fails(const char* step) {
  const char* chosen = getenv("FAULT_AT");
  if (chosen == NULL || strcmp(chosen, step) != 0) return 0;
  if (getenv("FAULT_ERRNO") != NULL) {
    errno = atoi(getenv("FAULT_ERRNO"));
    return 1;
  }
  if (getenv("FAULT_APPEND") == NULL) raise(SIGKILL);
  FILE* file = fopen(getenv("FAULT_APPEND"), "a");
  fputs("# theirs\n", file);
  return fclose(file);
}

#define STEP(name, ...) \
  return fails(#name) ? -1 : ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__)

// Short writes, so that the loop around them is exercised too.
ssize_t write(int file, const void* bytes, size_t size) {
  STEP(write, file, bytes, size < 100 ? size : 100);
}
int fchmod(int file, mode_t mode) { STEP(fchmod, file, mode); }
int fsync(int file) { STEP(fsync, file); }
int rename(const char* from, const char* to) { STEP(rename, from, to); }
int linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  STEP(linkat, from_folder, from, to_folder, to, flags);
}

int open64(const char* path, int flags, ...) {
  const int unnamed = (flags & O_TMPFILE) == O_TMPFILE;
  if (unnamed && getenv("FAULT_NO_TMPFILE") != NULL) {
    errno = EOPNOTSUPP;
    return -1;
  }
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = unnamed || (flags & O_CREAT) ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  STEP(open64, path, flags, mode);
}
