#pragma once

#include <string>
#include <string_view>

namespace epweave {

// Whether the file starts as UTF-16 or UTF-32 text does, with or without a byte order mark.
bool has_wide_encoding(std::string_view source);

// The name in the file's coding line, or "utf-8".
std::string declared_encoding(std::string_view source);

// In `masked`, a copy of the source, makes an underscore of every byte of every non-ASCII
// character, read in the declared encoding. In GBK or Shift JIS a second byte can look like a
// backslash. Throws SourceError for an encoding that cannot be edited byte by byte.
void mask_non_ascii(std::string_view source, std::string& masked);

// Gives that masked copy for an encoding other than UTF-8, or throws SourceError.
using Codec = std::string (*)(std::string_view source, const std::string& encoding);

// Call it before any thread starts. Without it only UTF-8 is read.
void use_codec(Codec codec);

}  // namespace epweave
