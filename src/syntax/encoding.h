#pragma once

#include <string>
#include <string_view>

namespace epweave {

// Whether the file starts as UTF-16 or UTF-32 text does, with or without a byte order mark.
bool has_wide_encoding(std::string_view source);

// The name in the file's coding line, in lower case and without separators, or "utf8".
std::string declared_encoding(std::string_view source);

// In `masked`, a copy of the source, makes an underscore of every byte of every non-ASCII
// character, read in the declared encoding. In GBK or Shift JIS a second byte can look like a
// backslash. Throws SourceError for an encoding that cannot be edited byte by byte.
void mask_non_ascii(std::string_view source, std::string& masked);

}  // namespace epweave
