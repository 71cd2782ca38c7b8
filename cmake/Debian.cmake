# The .deb. A plain `cmake --install` leaves out the files that belong to the whole system.
set(system COMPONENT system EXCLUDE_FROM_ALL)
install(DIRECTORY deploy/systemd/ DESTINATION lib/systemd/system ${system}
  FILES_MATCHING PATTERN *.service PATTERN *.target)
install(FILES deploy/systemd/stoker.sysusers DESTINATION lib/sysusers.d RENAME stoker.conf ${system})
install(FILES deploy/systemd/stoker.tmpfiles DESTINATION lib/tmpfiles.d RENAME stoker.conf ${system})
install(FILES deploy/systemd/stoker.toml DESTINATION /etc/stoker ${system})
install(DIRECTORY deploy/grafana deploy/prometheus deploy/slurm DESTINATION share/stoker ${system})
install(PROGRAMS deploy/torchrun/train.sh DESTINATION share/stoker/torchrun ${system})

set(CPACK_GENERATOR DEB)
foreach(component programs development system)
  list(APPEND CPACK_INSTALL_CMAKE_PROJECTS "${PROJECT_BINARY_DIR}" Stoker ${component} /)
endforeach()
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_CONTACT "Stoker maintainers <stoker@localhost>")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Compile cache, checkpoint stager and device agent for PyTorch")
set(CPACK_PACKAGE_DESCRIPTION
  "Four daemons that outlive a training job, their systemd units, the stoker\ncommand and the C++ client. The Python client is a wheel.")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
string(JOIN ", " CPACK_DEBIAN_PACKAGE_DEPENDS
  bubblewrap ca-certificates libgomp1
  "systemd | systemd-standalone-sysusers" "systemd | systemd-standalone-tmpfiles")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS g++)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS libvulkan1)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA conffiles postinst postrm prerm triggers)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND "${CMAKE_CURRENT_LIST_DIR}/debian/")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
