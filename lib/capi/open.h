// Chooses the backends and the engine that a config asks for.
#pragma once

#include "lib/capi/structs.h"

namespace offstep::capi {

std::unique_ptr<Engine> open_engine(const offstep_config& config);

}  // namespace offstep::capi
