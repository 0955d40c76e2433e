// Preloaded, this makes the folder SYSFS stand for /sys.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

static const char *moved(const char *path, char *room) {
  if (strncmp(path, "/sys/", 5) != 0) return path;
  snprintf(room, PATH_MAX, "%s%s", SYSFS, path + 4);
  return room;
}

int open64(const char *path, int flags, unsigned mode) {
  char room[PATH_MAX];
  int (*real)(const char *, int, unsigned) = dlsym(RTLD_NEXT, "open64");
  return real(moved(path, room), flags, mode);
}

DIR *opendir(const char *path) {
  char room[PATH_MAX];
  DIR *(*real)(const char *) = dlsym(RTLD_NEXT, "opendir");
  return real(moved(path, room));
}
