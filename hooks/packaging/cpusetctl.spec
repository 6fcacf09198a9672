Name: cpusetctl
Version: %{cpusetctl_version}
Release: 1
Summary: Cpuset manager for pbs_mom
# The static programs contain glibc, hwloc and Rust crates: see the file "copyright".
License: MIT AND LGPL-2.1-or-later AND BSD-3-Clause AND Apache-2.0
Group: System Environment/Daemons
AutoReqProv: no
Recommends: logrotate

# The rpm of EL7 can read neither zstd nor the links under /usr/lib/.build-id.
%define _binary_payload w9.gzdio
%define _build_id_links none
%define __os_install_post %{nil}

%description
Confines each job of Torque or OpenPBS to the CPUs that qstat shows for it,
on cgroup v1 and v2. No mom is changed until "cpusetctl setup" is run.

%install
cp -a %{tree}/. %{buildroot}
cd %{buildroot}/usr/share
mkdir -p licenses/cpusetctl
mv doc/cpusetctl/LICENSE doc/cpusetctl/copyright doc/cpusetctl/third-party-licences licenses/cpusetctl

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
/usr/share/selinux/packages/cpusetctl.cil
/usr/share/zsh/site-functions/*
%doc /usr/share/man/*/*
%doc /usr/share/doc/cpusetctl
%license /usr/share/licenses/cpusetctl

%changelog
* %(LC_ALL=C date '+%%a %%b %%d %%Y') %{packager} - %{version}-%{release}
- See CHANGELOG.md for what has changed, and what to do on upgrading.
