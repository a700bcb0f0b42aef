// Package systemd asks this host's systemd about its units.
package systemd

import (
	"context"
	"os"
	"os/exec"
	"strconv"
	"strings"
)

// Unit is what systemd says of a unit. The zero Unit is one of which nothing is known.
type Unit struct {
	// State is "active", "activating", "deactivating", "inactive", "failed" or "reloading".
	State string
	// Enabled is set for a unit that starts at boot.
	Enabled bool
	// PID is that of a service's main process, or 0.
	PID int
	// Listen has a socket's paths and addresses.
	Listen []string
}

// Wanted reports whether the unit runs, or is on its way there.
func (u Unit) Wanted() bool {
	return u.State == "active" || u.State == "activating" || u.State == "reloading"
}

// Units describes units by their full names. It is empty where there is no
// systemd, or none that answers this process.
func Units(ctx context.Context, names ...string) map[string]Unit {
	if _, err := os.Stat("/run/systemd/system"); err != nil {
		return nil
	}
	args := append([]string{"show", "--property=Id,ActiveState,UnitFileState,MainPID,Listen", "--"}, names...)
	cmd := exec.CommandContext(ctx, "systemctl", args...)
	// With NOTIFY_SOCKET, systemctl would report its own end as that of the caller's unit.
	cmd.Env = []string{}
	out, err := cmd.Output()
	if err != nil {
		return nil
	}
	return parse(string(out))
}

func parse(text string) map[string]Unit {
	units := map[string]Unit{}
	for block := range strings.SplitSeq(strings.TrimSpace(text), "\n\n") {
		var name string
		var u Unit
		for line := range strings.SplitSeq(block, "\n") {
			switch key, value, _ := strings.Cut(line, "="); key {
			case "Id":
				name = value
			case "ActiveState":
				u.State = value
			case "UnitFileState":
				u.Enabled = value == "enabled"
			case "MainPID":
				u.PID, _ = strconv.Atoi(value) // 0 says that there is none
			case "Listen":
				u.Listen = append(u.Listen, strings.TrimSuffix(value, " (Stream)"))
			}
		}
		units[name] = u
	}
	return units
}
