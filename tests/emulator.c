// Runs one list of operators on two threads. Built for Arm by emulator.py, which describes the image.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void (*run)(int64_t, int64_t, int64_t *);
static int64_t job[5];

static void *second_thread(void *unused) {
    run(1, 2, job);
    return unused;
}

// The arguments are the image, and "library:symbol" for each operator, starting with the one that runs the others.
int main(int argc, char **argv) {
    int file = open(argv[1], O_RDWR);
    int64_t *image = mmap((void *)BASE, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    int64_t count = image[0], stride = image[1], *words = image + 8, operators[argc];
    for (int index = 2; index < argc; index++) {
        char *library = strtok(argv[index], ":");
        operators[index - 2] = (int64_t)dlsym(dlopen(library, RTLD_NOW), strtok(0, ":"));
    }
    for (int64_t index = 0; index < count; index += WIDTH)
        words[index] = operators[words[index]];
    int64_t fields[] = {(int64_t)words, (int64_t)(words + count), (int64_t)malloc(2 * stride), stride, (int64_t)sched_yield};
    memcpy(job, fields, sizeof job);
    run = (void *)operators[0];
    pthread_t thread;
    pthread_create(&thread, 0, second_thread, 0);
    run(0, 1, job);
    return pthread_join(thread, 0);
}
