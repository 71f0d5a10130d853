// Feeds this GPU's files of the NVML stand-in.
#pragma once
#include <map>

#include "device.h"

namespace timed {

using Readings = std::map<std::string, std::string>;

// These two need the device's lock. An operation with no end is blocked, and counts as busy until now.
void note_activity(Kind kind, Time start, std::optional<Time> end);
Readings readings_due();

void publish(const Readings &readings);

}  // namespace timed
