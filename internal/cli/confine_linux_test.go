package cli_test

import (
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// giveUpTheFirewall runs the tests anew without CAP_NET_ADMIN, if they are
// root's. They use this machine's own network, where a berth up that lacks
// --firewall=false must fail and not install rules.
func giveUpTheFirewall() {
	runtime.LockOSThread() // the bounding set is a thread's
	defer runtime.UnlockOSThread()
	if has, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_NET_ADMIN, 0, 0, 0); has != 1 {
		return
	}
	if unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_NET_ADMIN, 0, 0, 0) == nil {
		panic(syscall.Exec("/proc/self/exe", os.Args, os.Environ()))
	}
}
