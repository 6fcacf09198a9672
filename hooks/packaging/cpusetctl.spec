Name: cpusetctl
Version: %{cpusetctl_version}
Release: 1
Summary: cpuset manager for pbs_mom
License: MIT
AutoReqProv: no

# The rpm of EL7 can read neither zstd nor the links under /usr/lib/.build-id.
%define _binary_payload w9.gzdio
%define _build_id_links none
%define __os_install_post %{nil}

%description
Confines each job of Torque or OpenPBS to the CPUs that qstat shows for it,
on cgroup v1 and v2. No mom is changed until "cpusetctl setup" is run.

%install
cp -a %{tree}/. %{buildroot}

%post -f %{after_install}

%preun -f %{before_removal}

%files
%defattr(-,root,root,-)
%config(noreplace) /etc/cpusetctl.toml
%config(noreplace) /etc/logrotate.d/cpusetctl
/usr/bin/cpusetctl
%dir /usr/libexec/cpusetctl
/usr/libexec/cpusetctl/cpusetctl-starter
%attr(4755,root,root) /usr/libexec/cpusetctl/cpusetctl-join
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
/usr/share/man/*/*
/usr/share/doc/cpusetctl
