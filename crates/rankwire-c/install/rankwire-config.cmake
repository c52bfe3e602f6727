# Gives the targets rankwire::rankwire, which is shared, and rankwire::static.
if(TARGET rankwire::rankwire)
  return()
endif()
get_filename_component(_rankwire_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(rankwire::rankwire SHARED IMPORTED)
set_target_properties(rankwire::rankwire PROPERTIES
  IMPORTED_LOCATION "${_rankwire_prefix}/lib/@SONAME@"
  IMPORTED_SONAME "@SONAME@"
  INTERFACE_INCLUDE_DIRECTORIES "${_rankwire_prefix}/include")

add_library(rankwire::static STATIC IMPORTED)
set_target_properties(rankwire::static PROPERTIES
  IMPORTED_LOCATION "${_rankwire_prefix}/lib/librankwire.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_rankwire_prefix}/include"
  INTERFACE_LINK_LIBRARIES "pthread;dl;rt;m")

unset(_rankwire_prefix)
