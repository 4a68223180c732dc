/* Writes the flight recorder out from a signal handler, so that it works even while the main thread
 * is blocked. USR2 only writes it. TERM writes it and then ends the process, as it would have. */
#include "engine.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

static struct {
    const char *folder, *path, *memory;
    size_t bytes;
    pid_t owner;
} dump;

static void write_records(int number) {
    int saved = errno;
    struct stat folder;
    if (getpid() == dump.owner && (!mkdir(dump.folder, 0700) || errno == EEXIST) && !lstat(dump.folder, &folder) &&
        S_ISDIR(folder.st_mode) && folder.st_uid == geteuid()) {
        int file = open(dump.path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        ssize_t written = 1;
        for (size_t at = 0; file >= 0 && written > 0 && at < dump.bytes; at += (size_t)written)
            written = write(file, dump.memory + at, dump.bytes - at);
        if (file >= 0) close(file);
    }
    if (number == SIGTERM) {
        signal(SIGTERM, SIG_DFL);
        raise(SIGTERM);
    }
    errno = saved;
}

PyObject *write_on_signals(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long memory;
    if (!PyArg_ParseTuple(arguments, "yyKn", &dump.folder, &dump.path, &memory, &dump.bytes)) return NULL;
    Py_INCREF(arguments); /* it owns the paths */
    dump.memory = (const char *)memory;
    dump.owner = getpid();
    const int numbers[] = {SIGUSR2, SIGTERM};
    for (int index = 0; index < 2; index++) {
        struct sigaction present, ours = {.sa_handler = write_records, .sa_flags = SA_RESTART};
        if (!sigaction(numbers[index], NULL, &present) && present.sa_handler == SIG_DFL)
            sigaction(numbers[index], &ours, NULL);
    }
    Py_RETURN_NONE;
}
