// Command pause prints its environment and waits. It holds a Pod's sandbox,
// and shows what a container was told.
package main

import (
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
)

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, os.Interrupt, syscall.SIGTERM)
	fmt.Println(strings.Join(append(os.Environ(), "END"), "\n"))
	<-stop
}
