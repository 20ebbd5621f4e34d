#pragma once

#include "contract/finding.h"

// EP001 to EP099: trouble with files and settings, as opposed to what a source file says.
namespace epweave::codes {

inline constexpr Code kMissingPath{"EP001", "path not found", "check the spelling of the path"};
inline constexpr Code kUnreadable{"EP002", "cannot read",
                                  "make it readable, or add it to `exclude` in the settings"};
inline constexpr Code kNotAFile{"EP003", "not a regular file",
                                "name a Python file or a folder, or pass `-` to read a stream"};
inline constexpr Code kOversizedFile{"EP004", "file too large",
                                     "split the file, or add it to `exclude` in the settings"};

inline constexpr Code kWriteFailed{
    "EP010", "cannot write",
    "the file is as it was; see that its folder is writable and has room, then run again"};
inline constexpr Code kReadOnly{"EP011", "read-only file",
                                "make it writable with `chmod u+w`, or work on a copy"};
inline constexpr Code kHardLinked{
    "EP012", "file has hard links",
    "work on a copy, or part it from its other names: `cp -p FILE new && mv new FILE`"};
inline constexpr Code kChangedSinceRead{"EP013", "file changed while epweave ran",
                                        "the other program's version was kept; run again"};
inline constexpr Code kOwnerNotKept{"EP014", "cannot keep the file's owner or attributes",
                                    "run as the file's owner, or work on a copy"};

inline constexpr Code kBadSettings{"EP020", "invalid settings",
                                   "correct it; until then the files it governs are left alone"};
inline constexpr Code kBadRules{"EP021", "invalid rules",
                                "correct the rule file, or take its folder out of `rules`"};

inline constexpr Code kGeneratedFile{
    "EP030", "file is generated from a modular file",
    "run `epweave rewrite` again after each regeneration, or work on a copy"};
inline constexpr Code kWouldChange{"EP031", "file would change",
                                   "run the same command without --check or --diff"};

inline constexpr Code kUnexpectedFailure{
    "EP099", "unexpected failure",
    "the file is as it was; unless memory ran out, please report this as a bug in epweave"};

}  // namespace epweave::codes
