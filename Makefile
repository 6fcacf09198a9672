PREFIX ?= /usr/local
DESTDIR ?=
# `static` needs no hwloc or glibc on the node. `dynamic` is for distributions without libhwloc.a.
LINK ?= static
# Cargo's profile for the static programs.
PROFILE ?= release

CARGO ?= cargo
PYTHON := /usr/bin/python3
OWN_TRIPLE := $(shell rustc -vV 2>/dev/null | sed -n 's/^host: //p')
# Another one, such as aarch64-unknown-linux-gnu, builds for that kind of node.
TRIPLE := $(OWN_TRIPLE)
CPU := $(firstword $(subst -, ,$(TRIPLE)))
# Naming the target keeps the static flag from cargo's own macros, and the two builds apart.
STATIC := target/$(TRIPLE)/$(subst dev,debug,$(PROFILE))
MAIN := $(if $(filter static,$(LINK)),$(STATIC),target/release)/cpusetctl
BUILD_PACKAGES := build-essential pkg-config libhwloc-dev libudev-dev
TEST_PACKAGES := hwloc-nox $(shell cat vm-tests/packages.txt)
LIBEXEC := $(DESTDIR)$(PREFIX)/libexec/cpusetctl
SHARE := $(DESTDIR)$(PREFIX)/share
UNITS := $(DESTDIR)$(PREFIX)/lib/systemd/system
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
STATIC_FLAGS := RUSTFLAGS='-C target-feature=+crt-static -L native=$(CURDIR)/target/stubs'
FOR_STATIC := --locked --target $(TRIPLE) --target-dir target
# Whoever builds a package is its maintainer, and should say so here.
MAINTAINER ?= The cpusetctl maintainers <cpusetctl@packages.invalid>
TREE := $(CURDIR)/target/package
# The release whose packages the tests upgrade from, and where it is built.
FIRST_RELEASE := a618822
RELEASE_TREE := target/first-release
GUESTS_AT_ONCE ?= 3
FUZZ_SECONDS ?= 3600
LIBFUZZER ?= $(lastword $(wildcard /usr/lib/llvm-*/lib/libFuzzer.a))
COVERAGE := -C opt-level=1 -C codegen-units=1 -C passes=sancov-module \
    $(addprefix -C llvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
STAGE := target/stage
PACKAGES := target
STRIP := strip
DEB_ARCHITECTURE = $(shell dpkg --print-architecture)
# Writes the man pages and completions. It runs on this machine, and is not installed.
MANUAL_WRITER := $(dir $(MAIN))examples/manuals
LINKER_VARIABLE := CARGO_TARGET_$(shell echo $(TRIPLE) | tr a-z- A-Z_)_LINKER
ARM_ROOT := target/vm/root-aarch64

ifneq ($(TRIPLE),$(OWN_TRIPLE))
ifneq ($(LINK),static)
$(error LINK=$(LINK) can't build for $(TRIPLE): leave LINK out, or build on such a node)
endif
GNU_TRIPLE := $(subst -unknown,,$(TRIPLE))
# Where the node's libhwloc-dev is unpacked, if it isn't installed. Not SYSROOT, which the pkg-config crate
# would heed in the build for this machine too.
CROSS_ROOT ?=
LINKER = $(LINKER_VARIABLE)=$(GNU_TRIPLE)-gcc
STATIC_FLAGS += PKG_CONFIG_ALLOW_CROSS=1 PKG_CONFIG_SYSROOT_DIR=$(abspath $(CROSS_ROOT)) \
    PKG_CONFIG_LIBDIR=$(abspath $(CROSS_ROOT))/usr/lib/$(GNU_TRIPLE)/pkgconfig
STAGE := target/stage-$(CPU)
PACKAGES := target/$(TRIPLE)
STRIP := $(GNU_TRIPLE)-strip
DEB_ARCHITECTURE = $(shell dpkg-architecture -t $(GNU_TRIPLE) -q DEB_HOST_ARCH 2>/dev/null)
MANUAL_WRITER := target/$(OWN_TRIPLE)/debug/examples/manuals
static: cross-tools
endif
ifeq ($(CPU),aarch64)
LINKER = $(LINKER_VARIABLE)=$(CURDIR)/hooks/packaging/link-static-pie $(GNU_TRIPLE:%=LINK_WITH=%-gcc)
endif
STATIC_FLAGS += $(LINKER)

.PHONY: all static stubs dynamic install stage package-tree deb rpm check-packages demo test unit-test vm-test bench fuzz \
        kernels first-release release-1.0.1 manual-writer arm-root build-tools cross-tools test-tools clean
.DEFAULT_GOAL := all

all: $(LINK) manual-writer

# In any profile the helper is built as it is shipped, without the standard library.
static: stubs
	$(STATIC_FLAGS) $(CARGO) build --profile $(PROFILE) $(FOR_STATIC) --bin cpusetctl --bin cpusetctl-starter
	$(STATIC_FLAGS) $(CARGO) rustc --profile $(PROFILE) $(FOR_STATIC) --bin cpusetctl-join -- -C panic=abort

# hwloc asks to be linked with udev, which has no static library: see src/linux/sys/udev_stubs.rs.
stubs: build-tools
	mkdir -p target/stubs
	test -e target/stubs/libudev.a || printf '!<arch>\n' > target/stubs/libudev.a

# The starter and its helper are static even here, so that a job's LD_PRELOAD can't break them.
dynamic: build-tools
	$(CARGO) build --release --locked --target-dir target --bin cpusetctl
	RUSTFLAGS='-C target-feature=+crt-static' $(LINKER) $(CARGO) build --release --locked --target $(TRIPLE) \
	    --target-dir target --bin cpusetctl-starter --bin cpusetctl-join

install: all
	install -D -s --strip-program=$(STRIP) -m 755 $(MAIN) $(DESTDIR)$(PREFIX)/bin/cpusetctl
	install -D -s --strip-program=$(STRIP) -m 755 $(STATIC)/cpusetctl-starter $(LIBEXEC)/cpusetctl-starter
	install -D -s --strip-program=$(STRIP) -m 4755 $(STATIC)/cpusetctl-join $(LIBEXEC)/cpusetctl-join
	umask 022 && $(MANUAL_WRITER) $(SHARE)
	install -D -m 644 -t $(UNITS) hooks/node/cpusetctl-reconcile.*
	sed -i 's|@BINDIR@|$(PREFIX)/bin|' $(UNITS)/cpusetctl-reconcile.service
	install -D -m 644 -t $(SHARE)/selinux/packages hooks/selinux/cpusetctl.cil
	install -D -m 644 -t $(SHARE)/doc/cpusetctl README.md CHANGELOG.md LICENSE hooks/node/cpusetctl.toml \
	    hooks/node/alerts.yml hooks/node/logrotate
	install -D -m 644 -t $(SHARE)/doc/cpusetctl/docs docs/*.md

# The writer is built as the program is, so that the two share their dependencies. A cross build can't share them.
manual-writer: stubs
ifneq ($(TRIPLE),$(OWN_TRIPLE))
	$(MAKE) manual-writer TRIPLE=$(OWN_TRIPLE) PROFILE=dev
else ifeq ($(LINK),static)
	$(STATIC_FLAGS) $(CARGO) build --profile $(PROFILE) $(FOR_STATIC) --example manuals
else
	$(CARGO) build --release --locked --target-dir target --example manuals
endif

stage:
	$(MAKE) install DESTDIR=$(CURDIR)/$(STAGE) PREFIX=/usr

package-tree:
	@.ci/debian-packages python3
	rm -rf $(TREE)
	umask 022 && $(MAKE) install LINK=static DESTDIR=$(TREE) PREFIX=/usr
	install -D -m 644 -t $(TREE)/etc hooks/node/cpusetctl.toml
	install -D -m 644 hooks/node/logrotate $(TREE)/etc/logrotate.d/cpusetctl
	gzip -9n $(TREE)/usr/share/man/*/*
	umask 022 && cat hooks/packaging/copyright LICENSE > $(TREE)/usr/share/doc/cpusetctl/copyright && \
	    $(PYTHON) hooks/packaging/notices.py $(TRIPLE) > $(TREE)/usr/share/doc/cpusetctl/third-party-licences

deb: package-tree
	hooks/packaging/build-deb $(TREE) $(VERSION) $(DEB_ARCHITECTURE) '$(MAINTAINER)' $(PACKAGES)

rpm: package-tree
	@.ci/debian-packages rpm
	rpmbuild --quiet -bb hooks/packaging/cpusetctl.spec --target $(subst powerpc,ppc,$(CPU))-linux \
	    -D 'cpusetctl_version $(VERSION)' -D 'tree $(TREE)' -D 'packager $(MAINTAINER)' \
	    -D 'after_install $(CURDIR)/hooks/packaging/after-install' \
	    -D 'before_removal $(CURDIR)/hooks/packaging/before-removal' -D '_topdir $(TREE).rpmbuild' \
	    -D '_rpmdir $(CURDIR)/$(PACKAGES)' -D '_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm'

check-packages: deb rpm
	@.ci/debian-packages lintian rpmlint
	lintian --fail-on error,warning $(PACKAGES)/cpusetctl_$(VERSION)_*.deb
	rpmlint --config hooks/packaging/rpmlint.toml $(PACKAGES)/cpusetctl-$(VERSION)-*.rpm

demo: stage test-tools $(if $(filter aarch64,$(CPU)),arm-root)
	$(PYTHON) vm-tests/demo.py $(CPU)

test: unit-test vm-test

unit-test: stubs test-tools
	$(STATIC_FLAGS) $(CARGO) test $(FOR_STATIC) $(if $(CPUSETCTL_CORPUS),-- --include-ignored)
	$(PYTHON) -m unittest discover tests/openpbs_hook

# A guest uses one core at most, and often waits.
vm-test: first-release stage deb rpm test-tools
	$(PYTHON) -m pytest vm-tests -n $(GUESTS_AT_ONCE)

kernels: test-tools
	cd vm-tests && $(PYTHON) -m harness.kernel

# What an ARM guest has in place of the host's root. Packages are only unpacked, so nothing is emulated.
arm-root:
	@.ci/debian-packages mmdebstrap qemu-system-arm gcc-aarch64-linux-gnu libc6-dev-arm64-cross
	test -d $(ARM_ROOT) || { rm -rf $(ARM_ROOT).new && mkdir -p $(ARM_ROOT).new && \
	    mmdebstrap --variant=extract --architectures=arm64 \
	        --include='?essential' --include=busybox-static,klibc-utils,iproute2,mount,procps,python3 \
	        "$$(. /etc/os-release && echo $$VERSION_CODENAME)" $(ARM_ROOT).new && mv $(ARM_ROOT).new $(ARM_ROOT); }

# Its packages, for the test of an upgrade. It shares its dependencies with the unit tests.
first-release: stubs
	if git cat-file -e $(FIRST_RELEASE) && ! ls $(RELEASE_TREE)/target/*.rpm; then \
	    mkdir -p $(RELEASE_TREE) && git archive $(FIRST_RELEASE) | tar -x -C $(RELEASE_TREE) && \
	    cd $(RELEASE_TREE) && CARGO_BUILD_BUILD_DIR=$(CURDIR)/target $(STATIC_FLAGS) \
	        $(CARGO) build $(FOR_STATIC) && \
	    $(MAKE) deb rpm CARGO=true STATIC=target/$(TRIPLE)/debug; \
	fi

release-1.0.1:
	$(MAKE) first-release FIRST_RELEASE=0c135c5 RELEASE_TREE=target/release-1.0.1

bench: stage test-tools
	@.ci/debian-packages cgroup-tools openmpi-bin mpich
	$(STATIC_FLAGS) $(CARGO) bench $(FOR_STATIC) --bench placement
	$(PYTHON) tests/bench/commands.py $(MAIN)
	$(PYTHON) tests/bench/share.py $(MAIN)
	$(PYTHON) vm-tests/bench_start.py
	$(PYTHON) vm-tests/bench_wide.py
	$(PYTHON) vm-tests/bench_dense.py
	$(CC) -O2 -fopenmp -o target/bound tests/bench/bound.c
	$(PYTHON) vm-tests/bench_binding.py target/bound
	$(PYTHON) vm-tests/bench_ranks.py target/bound
	$(PYTHON) vm-tests/bench_bind_cost.py

# Outside CI. The test's own file says what is fed, and where finds are left.
fuzz: stubs
	@test -n '$(LIBFUZZER)' || { echo 'install libFuzzer, such as libfuzzer-14-dev, or set LIBFUZZER' >&2; exit 1; }
	RUSTFLAGS='--cfg fuzzing $(COVERAGE) -C link-arg=$(LIBFUZZER) -C link-arg=-lstdc++' FUZZ_SECONDS=$(FUZZ_SECONDS) \
	    $(CARGO) test --locked --target $(TRIPLE) --target-dir target/fuzz -p cpusetctl --lib \
	    guided_by_coverage -- --test-threads=1 --nocapture

build-tools:
	@.ci/debian-packages $(BUILD_PACKAGES)

# The node's libraries are left to the admin: installing them can upgrade this machine's own.
cross-tools:
	@.ci/debian-packages gcc-$(subst _,-,$(GNU_TRIPLE)) libc6-dev-$(DEB_ARCHITECTURE)-cross
	@test -d "$$(rustc --print target-libdir --target $(TRIPLE))" || \
	    { echo 'Rust has no standard library for $(TRIPLE): rustup target add $(TRIPLE)' >&2; exit 1; }
	@test -e $(CROSS_ROOT)/usr/lib/$(GNU_TRIPLE)/libhwloc.a || \
	    { echo 'there is no $(CROSS_ROOT)/usr/lib/$(GNU_TRIPLE)/libhwloc.a: see docs/install.md' >&2; exit 1; }

test-tools:
	@.ci/debian-packages $(TEST_PACKAGES)

clean:
	rm -rf target
