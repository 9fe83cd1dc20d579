// Loaded as libcuda.so.1 by a Python process. Every driver call is looked up here, and answered in Python.
// The interpreter's own symbols are declared by hand, so that building this needs no Python headers.
void *PyImport_ImportModule(const char *name);
void *PyObject_CallMethod(void *object, const char *name, const char *format, ...);
void *PyLong_AsVoidPtr(void *number);
void PyErr_Print(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);

int cuGetProcAddress_v2(const char *symbol, void **function, int version, unsigned long long flags, int *status)
{
    int state = PyGILState_Ensure();
    void *driver = PyImport_ImportModule("tests.standin.entry");
    void *address = driver ? PyObject_CallMethod(driver, "lookup", "s", symbol) : 0;
    if (!address) PyErr_Print();
    *function = address ? PyLong_AsVoidPtr(address) : 0;
    if (status) *status = !*function;
    PyGILState_Release(state);
    return 0;
}
