#include <csignal>
#include <stdexcept>

#include "cli/build/excerpt.h"
#include "cli/commands/command.h"
#include "cli/io/console.h"
#include "cli/io/python.h"
#include "cli/output/message.h"
#include "contract/error.h"
#include "syntax/encoding.h"
#include "text/strings.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

int main(int argc, char** argv) {
#ifdef __GLIBC__
  // Each file frees all that it took. Handing that back means faulting it in again for the next.
  // NOLINTBEGIN(concurrency-mt-unsafe): there is only one thread yet.
  mallopt(M_TRIM_THRESHOLD, 32 * 1024 * 1024);
  mallopt(M_MMAP_THRESHOLD, 4 * 1024 * 1024);
  mallopt(M_TOP_PAD, 1024 * 1024);
  // NOLINTEND(concurrency-mt-unsafe)
#endif
  using namespace epweave;
  // A closed pipe or a file size limit must fail one write, and not end the run halfway.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  use_codec(mask_with_python);
  try {
    const int exit_code = run_command_line({rewrite_command(), revert_command(), explain_command(),
                                            plan_command(), balance_command(), schedule_command()},
                                           {argv + 1, argv + argc});
    if (!flush_standard_output()) throw std::runtime_error("cannot write to standard output");
    return exit_code;
  } catch (const Error& error) {
    print_message(error.path(), error.finding());
    return kExitError;
  } catch (const std::exception& error) {
    const Console console(stderr);
    console.write(concat("epweave: ", console.tinted(Tint::kRed, "error"), ": ",
                         printable(error.what()), '\n'));
    return kExitError;
  }
}
