#pragma once

#include <string>
#include <string_view>

namespace epweave {

// Throws UsageError if the name is that of an input, as when a flag has swallowed an operand.
void check_output_name(const std::string& path);

// Writes a plan or a report whole, or leaves the old one. Throws Error.
void write_output(const std::string& path, std::string_view content);

// Writes and syncs a file that must not exist yet. Throws Error.
void create_file(const std::string& path, std::string_view content);

}  // namespace epweave
