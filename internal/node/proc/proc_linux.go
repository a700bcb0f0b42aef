package proc

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

func here() place {
	// A /proc that was mounted for another PID namespace describes other processes.
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return place{}
	}
	pids, err := os.Readlink("/proc/self/ns/pid")
	if err != nil {
		return place{}
	}
	// Start times are shifted by the reader's time namespace, where there are such.
	clock, _ := os.Readlink("/proc/self/ns/time")
	hostname, _ := os.Hostname()
	return place{
		machine:   machineName(readLine("/etc/machine-id"), hostname),
		boot:      readLine("/proc/sys/kernel/random/boot_id"),
		namespace: pids + clock,
	}
}

func readLine(file string) string {
	text, _ := os.ReadFile(file) // a missing file is an unknown value
	return strings.TrimSpace(string(text))
}

func startTime(pid int) (uint64, error) {
	process, err := procfs.NewProc(pid)
	var stat procfs.ProcStat
	if err == nil {
		stat, err = process.Stat()
	}
	// With hidepid, /proc leaves out other users' processes; kill does not.
	if err != nil && errors.Is(unix.Kill(pid, 0), unix.ESRCH) {
		return 0, errAbsent
	}
	// A process whose first thread has ended shows as a zombie while the others run.
	if stat.State == "X" || stat.State == "Z" && stat.NumThreads == 1 {
		return 0, errAbsent
	}
	return stat.Starttime, err
}
