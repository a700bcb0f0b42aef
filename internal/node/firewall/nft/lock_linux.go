package nft

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall"
)

// lockName is an abstract socket. Like the table, it belongs to the network
// namespace whatever files a process sees, and it goes when its holder dies.
const lockName = "@berth-firewall"

func lockNamespace() (unlock func(), err error) {
	for range 3 {
		listener, err := net.Listen("unix", lockName)
		if err == nil {
			go func() {
				for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
					_ = conn.Close()
				}
			}()
			return func() { _ = listener.Close() }, nil
		}
		if !errors.Is(err, unix.EADDRINUSE) {
			return nil, fmt.Errorf("locking the firewall: %w", err)
		}
		if err := CheckIdle(); err != nil {
			return nil, err
		}
		time.Sleep(10 * time.Millisecond) // the holder may be on its way in or out
	}
	// Anybody can bind the name, and that must not keep the firewall from starting.
	return func() {}, nil
}

// CheckIdle returns [firewall.ErrBusy] if another process keeps the rules of this network namespace.
func CheckIdle() error {
	if holder, err := lockHolder(); err == nil && mayKeepRules(holder) {
		return fmt.Errorf("%w (process %d); stop it first", firewall.ErrBusy, holder.Pid)
	}
	return nil
}

func lockHolder() (holder *unix.Ucred, err error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: lockName})
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	err = control(conn, func(fd int) error {
		holder, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		return err
	})
	return holder, err
}

func mayKeepRules(p *unix.Ucred) bool {
	if p.Uid == 0 || int(p.Uid) == os.Geteuid() {
		return true
	}
	// Capabilities count only in this user namespace: anybody has them all in one of their own.
	theirs, _ := os.ReadFile(fmt.Sprintf("/proc/%d/uid_map", p.Pid))
	ours, _ := os.ReadFile("/proc/self/uid_map")
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid))
	_, rest, _ := strings.Cut(string(status), "\nCapEff:")
	var capabilities uint64
	_, _ = fmt.Sscanf(rest, "%x", &capabilities) // unreadable means none
	return string(theirs) == string(ours) && capabilities&(1<<unix.CAP_NET_ADMIN) != 0
}
