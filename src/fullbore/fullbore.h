#pragma once

// The one header for programs that use Fullbore. Only the names that docs/cpp.md lists are public.
#include "fullbore/base/error.h"
#include "fullbore/comm/local_world.h"
#include "fullbore/engine/engine.h"
#include "fullbore/nn/block.h"
