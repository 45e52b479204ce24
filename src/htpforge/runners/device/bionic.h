/* The little of Android's C library that run.c uses, and its entry point, so that no NDK is needed.
 * program.py links against a stand-in that has each function declared here. */
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#define SEEK_SET 0
#define SEEK_END 2
#define RTLD_NOW 2
#define CLOCK_MONOTONIC 1
typedef struct FILE FILE;
typedef long pthread_t;
struct timespec { long tv_sec, tv_nsec; };
struct pollfd { int fd; short events, revents; };

extern void *dlopen(const char *, int);
extern void *dlsym(void *, const char *);
extern char *dlerror(void);
extern void *calloc(size_t, size_t);
extern void free(void *);
extern _Noreturn void exit(int);
extern _Noreturn void _exit(int);
extern FILE *fopen(const char *, const char *);
extern int fseek(FILE *, long, int);
extern long ftell(FILE *);
extern size_t fread(void *, size_t, size_t, FILE *);
extern int fclose(FILE *);
extern int dprintf(int, const char *, ...);
extern int vdprintf(int, const char *, va_list);
extern int snprintf(char *, size_t, const char *, ...);
extern int strcmp(const char *, const char *);
extern size_t strlen(const char *);
extern long read(int, void *, size_t);
extern long write(int, const void *, size_t);
extern int dup(int);
extern int dup2(int, int);
extern int poll(struct pollfd *, unsigned, int);
extern int clock_gettime(int, struct timespec *);
extern int pthread_create(pthread_t *, const void *, void *(*)(void *), void *);
extern _Noreturn void __libc_init(void *, void *, int (*)(int, char **), const void *);

int main(int, char **);
__attribute__((used)) static void start(void *stack) {
  static void *no_constructors[6];
  __libc_init(stack, 0, main, no_constructors);
}
__attribute__((naked)) void _start(void) { __asm__("mov x29, #0\n mov x30, #0\n mov x0, sp\n b start"); }
