#pragma once

#include "contract/finding.h"

// What the rewriter can say about a file. docs/codes.md explains each one.
namespace epweave::codes {

inline constexpr Code kSyntax{"EP101", "invalid syntax", "fix the Python at this place"};
inline constexpr Code kIndentation{"EP102", "broken indentation", "fix the indentation"};
inline constexpr Code kConflictMarker{"EP103", "merge conflict", "resolve the conflict first"};
inline constexpr Code kEncoding{"EP104", "unusable encoding", "save the file as UTF-8"};
inline constexpr Code kTruncated{"EP105", "unfinished file",
                                 "close what is open, or restore the file if it was cut short"};
inline constexpr Code kLimit{"EP106", "past a size limit",
                             "move the MoE block to a smaller file or class, or exclude this file"};

inline constexpr Code kExpertsRead{
    "EP201", "experts used other than by calling them",
    "a rank holds only its own experts, so read what you need in __init__ and only call them here"};
inline constexpr Code kFeedback{
    "EP202", "one expert's output feeds a later one",
    "take the experts' inputs from values that the loop does not change, and collect the outputs "
    "in a separate tensor"};
inline constexpr Code kLoopExit{
    "EP203", "the loop's exit cannot be decided before the exchange",
    "decide which experts run before calling any, and return only after the loop"};
inline constexpr Code kLoopShape{
    "EP204", "the loop cannot be split at the expert call",
    "call one expert in each iteration, in a plain statement under nothing but `if` and `for`"};
inline constexpr Code kCallShape{"EP205", "an expert is not called on exactly one tensor",
                                 "pass one tensor, and apply anything else outside the expert"};
inline constexpr Code kUnevenExchanges{"EP206", "ranks could disagree on the number of exchanges",
                                       "call the experts once for the whole batch, or loop a "
                                       "number of times that is fixed in __init__"};
inline constexpr Code kOwnParallelism{
    "EP207", "the block does its own expert parallelism",
    "keep one of the two: remove that communication, or add `# epweave: skip` to the class"};
inline constexpr Code kUnsupportedLayout{
    "EP208", "this way of holding experts cannot be sharded",
    "move the expert computation into a module called as experts(x, index, weights), or declare a "
    "boundary with a local_compute_fn"};
inline constexpr Code kMethodShape{"EP209", "the method cannot be copied into a wrapper",
                                   "move the expert calls into a plain method of their own"};
inline constexpr Code kNameTaken{"EP210", "the class already uses one of epweave's names",
                                 "rename that member"};
inline constexpr Code kLoopState{
    "EP211", "a value cannot be carried across the exchange",
    "give each iteration its own values, assigned on every path to the expert call"};

inline constexpr Code kEdited{
    "EP301", "generated code was edited",
    "make the change in the original method instead, then use --force to discard this edit"};
inline constexpr Code kBrokenSplit{"EP302", "half of a split method is missing or changed",
                                   "restore it from version control, or undo the split by hand"};
inline constexpr Code kNewerFormat{"EP303", "written by a newer epweave", "upgrade epweave"};
inline constexpr Code kStillReferenced{"EP304", "other code uses a generated name",
                                       "change that code first"};
inline constexpr Code kSelfCheck{"EP305", "the rewrite failed its own check",
                                 "nothing was written; please report this with the class's source"};

inline constexpr Code kDisagreement{
    "EP401", "boundaries disagree",
    "give them one compute function and one set of placements, or classes of their own"};
inline constexpr Code kNoRegion{
    "EP402", "no expert region where one was asked for",
    "name the `experts` attribute, or give the boundary a `local_compute_fn`"};
inline constexpr Code kNoForward{
    "EP403", "no forward to split",
    "name the class that defines `forward`, or record the model again"};
inline constexpr Code kNeverInstalled{
    "EP404", "the function is not installed as a forward",
    "bind it in this file, in a statement of its own, with types.MethodType"};
inline constexpr Code kUnmatched{"EP405", "declaration or record matched nothing",
                                 "check the name, and that its file is among the paths given"};

}  // namespace epweave::codes
