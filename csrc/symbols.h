// Taking a loaded library's copies of the C++ standard library out of the process's symbols.
#pragma once

#include <string>

// PyPTO loads its libraries globally, and they are built for libstdc++'s old ABI. Some templates,
// such as the scanner of std::regex, have one name in both ABIs and two layouts. Code that is
// loaded later, such as an AOTInductor package, would call PyPTO's copy and abort.
//
// This hides such functions in every loaded library whose path has `name_part`. The libraries
// themselves are not affected if, like PyPTO's, they bound all their symbols when they were loaded.
void hide_standard_templates(std::string name_part);
