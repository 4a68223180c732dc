/* Watching a main thread that is blocked in somebody else's C code: alarms that need no GIL, which
 * MPI_Init holds, and a way to tell whether the thread has come back to Python. */
#include "engine.h"

#include <signal.h>
#include <unistd.h>

static struct {
    timer_t timer;
    const char *text;
    bool set;
} alarms[2];
enum { WARNING, DEADLINE };

static void ring(union sigval which) {
    const char *text = alarms[which.sival_int].text;
    ssize_t unused = write(STDERR_FILENO, text, strlen(text));
    (void)unused;
    if (which.sival_int != DEADLINE) return;
    usleep(200000); /* launchers drop output that they have not yet forwarded */
    _exit(1);
}

/* set_alarm(fatal, seconds, text) prints the text after that long, and if fatal ends the process. */
static PyObject *set_alarm(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int which;
    double seconds;
    const char *text;
    if (!PyArg_ParseTuple(arguments, "pds", &which, &seconds, &text)) return NULL;
    if (alarms[which].set || !(seconds < 1e9)) Py_RETURN_NONE;
    Py_INCREF(arguments); /* it owns the text, which an alarm that is already ringing may read at any time */
    alarms[which].text = text;
    struct sigevent event = {
        .sigev_notify = SIGEV_THREAD, .sigev_notify_function = ring, .sigev_value.sival_int = which};
    struct itimerspec when = {.it_value = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)}};
    alarms[which].set = !timer_create(CLOCK_MONOTONIC, &event, &alarms[which].timer);
    if (alarms[which].set) timer_settime(alarms[which].timer, 0, &when, NULL);
    Py_RETURN_NONE;
}

static PyObject *cancel_alarms(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    for (int which = WARNING; which <= DEADLINE; which++) {
        if (alarms[which].set) timer_delete(alarms[which].timer);
        alarms[which].set = false;
    }
    Py_RETURN_NONE;
}

static unsigned long turns;
static bool asked;

static int count_turn(void *Py_UNUSED(unused)) {
    turns++;
    asked = false;
    return 0;
}

/* Gives a higher number than last time only if the main thread has run Python code since. */
static PyObject *main_thread_turns(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    asked = asked || !Py_AddPendingCall(count_turn, NULL);
    return PyLong_FromUnsignedLong(turns);
}

PyMethodDef alarm_functions[] = {
    {"main_thread_turns", main_thread_turns, METH_NOARGS, NULL},
    {"set_alarm", set_alarm, METH_VARARGS, NULL},
    {"cancel_alarms", cancel_alarms, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
