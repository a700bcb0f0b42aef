// Google runs the stand-in for Google's firewall API, to try berth-cloud by hand.
package main

import (
	"flag"
	"log"
	"net/http"
	"os"

	"github.com/berth/berth/internal/testkit/cloudtest"
)

func main() {
	var faults cloudtest.Faults
	listen := flag.String("listen", "127.0.0.1:5001", "`ADDRESS` of the API")
	file := flag.String("credentials", "google.json", "`FILE` to write, for GOOGLE_APPLICATION_CREDENTIALS")
	quota := flag.Int("quota", 100, "most rules in the project")
	flag.IntVar(&faults.ThrottleEvery, "throttle-every", 0, "refuse every `N`th call")
	flag.BoolVar(&faults.Paged, "paged", false, "list two rules to a page")
	flag.IntVar(&faults.Late, "late", 0, "listings that miss a write")
	flag.IntVar(&faults.Slow, "slow", 0, "waits that return before an operation is done")
	flag.Parse()
	credentials, err := cloudtest.GoogleCredentials("http://" + *listen)
	if err == nil {
		err = os.WriteFile(*file, credentials, 0o600)
	}
	if err != nil {
		log.Fatal(err)
	}
	google := cloudtest.NewGoogle(*quota)
	google.SetFaults(faults)
	log.Printf("give berth-cloud gcp --endpoint http://%s/compute/v1/", *listen)
	log.Fatal(http.ListenAndServe(*listen, google))
}
