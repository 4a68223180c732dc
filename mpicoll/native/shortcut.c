/* The common call enters C directly. Python checks and plans a call the first time it sees it, and
 * teaches the engine; a later call with the same dtypes, shapes and keyword objects skips Python. */
#include "engine.h"

enum { OP, ROOT, ALGORITHM, REPRODUCIBLE, OUT, KEYWORDS, MEMOS = 512, WAYS = 8 };
enum { NOTHING, GIVEN_X, GIVEN_OUT, NEW_ARRAY };

typedef struct {
    Py_ssize_t kind;
    PyObject *keywords[OUT];
    Form x, out;
} Key;

typedef struct {
    Operand x, out;
} Given;

struct Memo {
    Key key;
    PyObject *held; /* keeps the key's objects alive, so that no other can take their addresses */
    Plan *plan;
    PyObject *new_array_arguments, *wrap; /* wrap: makes a tensor or a scalar of a new array, or None */
    int reads_x, target, result;
    size_t x_bytes, out_bytes;
    Py_ssize_t safe_overlap; /* the one offset of out from x at which they may overlap */
};

typedef struct {
    PyObject_HEAD
    PyMethodDef definition;
    Engine *engine;
    PyObject *in_python, *arguments; /* the tuple owns everything else here */
    Py_ssize_t kind;
    int accepted; /* a bit for each keyword that the method has */
} Shortcut;

static PyObject *keyword_names[KEYWORDS], *defaults[KEYWORDS], *numpy_empty;

int prepare_shortcuts(PyObject *numpy) {
    const char *names[] = {"op", "root", "algorithm", "reproducible", "out"};
    for (int index = 0; index < KEYWORDS; index++) keyword_names[index] = PyUnicode_InternFromString(names[index]);
    defaults[OP] = PyUnicode_InternFromString("sum");
    defaults[ROOT] = PyLong_FromLong(0);
    defaults[ALGORITHM] = PyUnicode_InternFromString("auto");
    defaults[REPRODUCIBLE] = Py_False;
    defaults[OUT] = Py_None;
    numpy_empty = PyObject_GetAttrString(numpy, "empty");
    return PyErr_Occurred() ? -1 : 0;
}

static inline bool see(PyObject *object, Form *form, Operand *operand, uint64_t *hash) {
    if (object == Py_None) return true;
    form->type = Py_TYPE(object);
    if (!(form->type == array_type ? see_array(object, form, operand) : see_other(object, form, operand))) return false;
    *hash = *hash * 31 + form->dtype + (uintptr_t)form->type;
    for (int axis = 0; axis < form->ndim; axis++) *hash = *hash * 1000003 + (uint64_t)form->shape[axis];
    return true;
}

/* Fills in the key and the operands, and returns the key's memo, or else the place for a new one. NULL for a call
 * that only Python takes. A key has several places, so that two calls in one loop do not keep evicting each other. */
static inline Memo *place_of(Engine *engine, Key *key, Given *given, Py_ssize_t kind, PyObject *x,
                             PyObject *const *keywords, bool *found) {
    *key = (Key){kind, {keywords[OP], keywords[ROOT], keywords[ALGORITHM], keywords[REPRODUCIBLE]}, {0}, {0}};
    uint64_t hash = (uint64_t)kind;
    for (int index = 0; index < OUT; index++) hash += (uintptr_t)keywords[index] << index;
    if (!see(x, &key->x, &given->x, &hash) || !see(keywords[OUT], &key->out, &given->out, &hash) || !engine->memos)
        return NULL;
    Memo *first = &engine->memos[(hash * 0x9e3779b97f4a7c15u >> 40) % (MEMOS - WAYS)];
    for (Memo *memo = first; memo < first + WAYS; memo++) {
        *found = memo->held && !memcmp(key, &memo->key, sizeof *key);
        if (*found || !memo->held) return memo;
    }
    return first + engine->sequence % WAYS;
}

static inline void release_given(Given *given) {
    Py_XDECREF(given->x.copy);
    Py_XDECREF(given->out.copy);
}

/* A tensor's form names no object. */
static PyObject *dtype_of(PyObject *object, const Operand *operand) {
    object = operand->copy ? operand->copy : object;
    return Py_TYPE(object) == array_type ? ((Array *)object)->dtype : Py_None;
}

PyObject *engine_learn(Engine *engine, PyObject *arguments) {
    Memo memo = {0};
    PyObject *x, *keywords[KEYWORDS];
    Py_ssize_t kind;
    if (!PyArg_ParseTuple(arguments, "O!nO(OOOOO)piiOOnnn", plan_type, &memo.plan, &kind, &x, &keywords[OP],
                          &keywords[ROOT], &keywords[ALGORITHM], &keywords[REPRODUCIBLE], &keywords[OUT], &memo.reads_x,
                          &memo.target, &memo.result, &memo.new_array_arguments, &memo.wrap, &memo.x_bytes,
                          &memo.out_bytes, &memo.safe_overlap))
        return NULL;
    if (!engine->memos && !engine->stopped && !(engine->memos = calloc(MEMOS, sizeof(Memo)))) return PyErr_NoMemory();
    bool found;
    Given given = {0};
    Memo *place = place_of(engine, &memo.key, &given, kind, x, keywords, &found);
    if (place)
        memo.held = Py_BuildValue("OOOOOOOOOOO", memo.plan, memo.new_array_arguments, memo.wrap, keywords[OP],
                                  keywords[ROOT], keywords[ALGORITHM], keywords[REPRODUCIBLE], Py_TYPE(x),
                                  Py_TYPE(keywords[OUT]), dtype_of(x, &given.x), dtype_of(keywords[OUT], &given.out));
    if (memo.held) {
        PyObject *replaced = place->held;
        *place = memo;
        Py_XDECREF(replaced);
    }
    release_given(&given);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

void forget_memos(Engine *engine) {
    for (int index = 0; engine->memos && index < MEMOS; index++) Py_XDECREF(engine->memos[index].held);
    free(engine->memos);
    engine->memos = NULL;
}

static inline bool usable(const Memo *memo, const Given *given) {
    if (memo->target == GIVEN_X) return given->x.writable;
    if (memo->target != GIVEN_OUT) return true;
    if (!given->out.writable) return false;
    if (!memo->reads_x) return true;
    Py_ssize_t offset = (Py_ssize_t)((uintptr_t)given->out.data - (uintptr_t)given->x.data);
    return offset >= (Py_ssize_t)memo->x_bytes || -offset >= (Py_ssize_t)memo->out_bytes ||
           offset == memo->safe_overlap;
}

/* Runs a known call on a claimed engine, and releases it. */
static inline Outcome repeat(Engine *engine, const Memo *memo, PyObject *x, PyObject *out, const Given *given,
                             PyObject **result) {
    /* Another thread may replace the memo while this one waits. */
    PyObject *held = Py_NewRef(memo->held), *wrap = memo->wrap, *objects[] = {Py_None, x, out, NULL};
    const int target = memo->target, returned = memo->result;
    Call call = {.engine = engine, .plan = memo->plan, .source = memo->reads_x ? given->x.data : NULL, .site = -1};
    if (target == NEW_ARRAY) objects[NEW_ARRAY] = PyObject_CallObject(numpy_empty, memo->new_array_arguments);
    Outcome outcome = FAILED;
    if (objects[target]) {
        call.target = target == GIVEN_X     ? given->x.data
                      : target == GIVEN_OUT ? given->out.data
                                            : data_of(objects[target]);
        call.owners[0] = given->x.copy ? given->x.copy : x;
        call.owners[1] = objects[target];
        outcome = perform_call(&call);
        hold_gil(&call);
        if (outcome == FAILED) report_failure(&call);
    }
    release_engine(engine);
    if (outcome == DONE)
        *result = returned == NEW_ARRAY && wrap != Py_None
                      ? PyObject_CallFunctionObjArgs(wrap, objects[NEW_ARRAY], NULL)
                      : Py_NewRef(objects[returned]);
    Py_XDECREF(objects[NEW_ARRAY]);
    Py_DECREF(held);
    return outcome;
}

static PyObject *call_python(Shortcut *self, PyObject *const *arguments, Py_ssize_t count, PyObject *names) {
    PyObject *positional = PyTuple_New(count), *keywords = names ? PyDict_New() : NULL, *result = NULL;
    bool built = positional && (keywords || !names);
    for (Py_ssize_t index = 0; built && index < count; index++)
        PyTuple_SetItem(positional, index, Py_NewRef(arguments[index]));
    for (Py_ssize_t index = 0; built && names && index < PyTuple_Size(names); index++)
        built = !PyDict_SetItem(keywords, PyTuple_GetItem(names, index), arguments[count + index]);
    if (built) result = PyObject_Call(self->in_python, positional, keywords);
    Py_XDECREF(positional);
    Py_XDECREF(keywords);
    return result;
}

static PyObject *shortcut_call(Shortcut *self, PyObject *const *arguments, Py_ssize_t count, PyObject *names) {
    Engine *engine = self->engine;
    PyObject *x = count ? arguments[0] : Py_None, *keywords[KEYWORDS];
    memcpy(keywords, defaults, sizeof keywords);
    bool known = count == (self->kind != 0) && !engine->stopped; /* kind 0 is the barrier */
    for (Py_ssize_t at = 0, total = names ? PyTuple_Size(names) : 0; known && at < total; at++) {
        PyObject *name = PyTuple_GetItem(names, at);
        int index = 0;
        while (index < KEYWORDS && keyword_names[index] != name) index++;
        if ((known = self->accepted >> index & 1)) keywords[index] = arguments[count + at];
    }
    Key key;
    Given given = {0};
    PyObject *result = NULL;
    bool found = false;
    const Memo *memo = known ? place_of(engine, &key, &given, self->kind, x, keywords, &found) : NULL;
    const bool repeated = found && usable(memo, &given) && claim_engine(engine);
    const Outcome outcome = repeated ? repeat(engine, memo, x, keywords[OUT], &given, &result) : DISAGREED;
    release_given(&given);
    if (outcome != DISAGREED) return result;
    if (repeated) engine->disagreed = true;
    return call_python(self, arguments, count, names);
}

/* Shortcut(engine, kind, accepted, method, name, doc) gives the built-in function that stands in for `method`. */
static PyObject *shortcut_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Shortcut parsed;
    if (!PyArg_ParseTuple(arguments, "OniOss", &parsed.engine, &parsed.kind, &parsed.accepted, &parsed.in_python,
                          &parsed.definition.ml_name, &parsed.definition.ml_doc))
        return NULL;
    Shortcut *self = (Shortcut *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->definition = (PyMethodDef){parsed.definition.ml_name, (PyCFunction)(void (*)(void))shortcut_call,
                                     METH_FASTCALL | METH_KEYWORDS, parsed.definition.ml_doc};
    self->engine = parsed.engine;
    self->kind = parsed.kind;
    self->accepted = parsed.accepted;
    self->in_python = parsed.in_python;
    self->arguments = Py_NewRef(arguments);
    PyObject *function = PyCFunction_NewEx(&self->definition, (PyObject *)self, NULL);
    Py_DECREF(self);
    return function;
}

static void shortcut_free(Shortcut *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    Py_XDECREF(self->arguments);
    PyObject_Free(self);
    Py_DECREF(type);
}

PyType_Spec shortcut_spec = {
    "mpicoll.native._core.Shortcut",
    sizeof(Shortcut),
    0,
    Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, shortcut_new}, {Py_tp_dealloc, shortcut_free}, {0, NULL}},
};
