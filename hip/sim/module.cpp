// One kernel file for one simulated family. The namespace keeps the families' templates apart in one binary.
#include "scheduler.h"

namespace LANEFUSE_SIM {
#include LANEFUSE_SOURCE
}
