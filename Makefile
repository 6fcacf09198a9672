PREFIX ?= /usr/local
DESTDIR ?=
# `static` needs no hwloc or glibc on the node. `dynamic` is for distributions without libhwloc.a.
LINK ?= static
# Cargo's profile for the static programs.
PROFILE ?= release

CARGO ?= cargo
PYTHON := /usr/bin/python3
TRIPLE := $(shell rustc -vV 2>/dev/null | sed -n 's/^host: //p')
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
TREE := $(CURDIR)/target/package
FIRST_RELEASE := a618822
GUESTS_AT_ONCE ?= 3

.PHONY: all static stubs dynamic install stage package-tree deb rpm demo test unit-test vm-test bench \
        kernels first-release build-tools test-tools clean

all: $(LINK)

# In any profile the helper is built as it is shipped, without the standard library.
static: stubs
	$(STATIC_FLAGS) $(CARGO) build --profile $(PROFILE) $(FOR_STATIC) --bin cpusetctl --bin cpusetctl-starter
	$(STATIC_FLAGS) $(CARGO) rustc --profile $(PROFILE) $(FOR_STATIC) --bin cpusetctl-join -- -C panic=abort

# hwloc asks to be linked with udev, which has no static library: see src/sys/udev_stubs.rs.
stubs: build-tools
	mkdir -p target/stubs
	test -e target/stubs/libudev.a || printf '!<arch>\n' > target/stubs/libudev.a

# The starter and its helper are static even here, so that a job's LD_PRELOAD can't break them.
dynamic: build-tools
	$(CARGO) build --release --locked --target-dir target --bin cpusetctl
	RUSTFLAGS='-C target-feature=+crt-static' $(CARGO) build --release --locked --target $(TRIPLE) \
	    --target-dir target --bin cpusetctl-starter --bin cpusetctl-join

install: all
	install -D -s -m 755 $(MAIN) $(DESTDIR)$(PREFIX)/bin/cpusetctl
	install -D -s -m 755 $(STATIC)/cpusetctl-starter $(LIBEXEC)/cpusetctl-starter
	install -D -s -m 4755 $(STATIC)/cpusetctl-join $(LIBEXEC)/cpusetctl-join
	umask 022 && $(MAIN) manuals $(SHARE)
	install -D -m 644 -t $(UNITS) hooks/node/cpusetctl-reconcile.*
	sed -i 's|@BINDIR@|$(PREFIX)/bin|' $(UNITS)/cpusetctl-reconcile.service
	install -D -m 644 -t $(SHARE)/doc/cpusetctl README.md LICENSE hooks/node/cpusetctl.toml hooks/node/alerts.yml \
	    hooks/node/logrotate
	install -D -m 644 -t $(SHARE)/doc/cpusetctl/docs docs/*.md

stage:
	$(MAKE) install DESTDIR=$(CURDIR)/target/stage PREFIX=/usr

package-tree:
	rm -rf $(TREE)
	umask 022 && $(MAKE) install LINK=static DESTDIR=$(TREE) PREFIX=/usr
	install -D -m 644 -t $(TREE)/etc hooks/node/cpusetctl.toml
	install -D -m 644 hooks/node/logrotate $(TREE)/etc/logrotate.d/cpusetctl
	gzip -9n $(TREE)/usr/share/man/man1/*

deb: package-tree
	rm -rf $(TREE).deb && cp -a $(TREE) $(TREE).deb
	install -D -m 755 hooks/packaging/before-removal $(TREE).deb/DEBIAN/prerm
	printf '%s\n' /etc/cpusetctl.toml /etc/logrotate.d/cpusetctl > $(TREE).deb/DEBIAN/conffiles
	sed "s/@VERSION@/$(VERSION)/; s/@ARCHITECTURE@/$$(dpkg --print-architecture)/" hooks/packaging/control \
	    > $(TREE).deb/DEBIAN/control
	dpkg-deb --root-owner-group -Zgzip --build $(TREE).deb target
	rm -r $(TREE).deb

rpm: package-tree
	@.ci/debian-packages rpm
	rpmbuild --quiet -bb hooks/packaging/cpusetctl.spec -D 'cpusetctl_version $(VERSION)' -D 'tree $(TREE)' \
	    -D 'before_removal $(CURDIR)/hooks/packaging/before-removal' -D '_topdir $(TREE).rpmbuild' \
	    -D '_rpmdir $(CURDIR)/target' -D '_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm'

demo: stage test-tools
	$(PYTHON) vm-tests/demo.py

test: unit-test vm-test

unit-test: stubs test-tools
	$(STATIC_FLAGS) $(CARGO) test $(FOR_STATIC) $(if $(CPUSETCTL_CORPUS),-- --include-ignored)
	$(PYTHON) -m unittest discover tests/openpbs_hook

# A guest uses one core at most, and often waits.
vm-test: first-release stage deb rpm test-tools
	$(PYTHON) -m pytest vm-tests -n $(GUESTS_AT_ONCE)

kernels: test-tools
	cd vm-tests && $(PYTHON) -m harness.kernel

# Its packages, for the test of an upgrade. It shares its dependencies with the unit tests.
first-release: stubs
	if git cat-file -e $(FIRST_RELEASE) && ! ls target/first-release/target/*.rpm; then \
	    mkdir -p target/first-release && git archive $(FIRST_RELEASE) | tar -x -C target/first-release && \
	    cd target/first-release && CARGO_BUILD_BUILD_DIR=$(CURDIR)/target $(STATIC_FLAGS) \
	        $(CARGO) build $(FOR_STATIC) && \
	    $(MAKE) deb rpm CARGO=true STATIC=target/$(TRIPLE)/debug; \
	fi

bench: stage test-tools
	@.ci/debian-packages cgroup-tools cpuset time
	$(STATIC_FLAGS) $(CARGO) bench $(FOR_STATIC) --bench placement
	$(PYTHON) tests/bench/scale.py $(MAIN)
	$(PYTHON) tests/bench/growth.py $(MAIN)
	$(CC) -O2 -static -o target/floor tests/bench/floor.c
	$(PYTHON) vm-tests/bench_start.py target/floor

build-tools:
	@.ci/debian-packages $(BUILD_PACKAGES)

test-tools:
	@.ci/debian-packages $(TEST_PACKAGES)

clean:
	rm -rf target
