<?xml version="1.0" encoding="UTF-8"?>
<!-- ZS-DUGP in a running "zsdugp serve" on port 9012, which keeps torch and the GPU warm. -->
<configuration>
  <version>2</version>
  <readers>
    <reader><dll>gadgetron_core_readers</dll><classname>AcquisitionReader</classname></reader>
    <reader><dll>gadgetron_core_readers</dll><classname>WaveformReader</classname></reader>
  </readers>
  <writers>
    <writer><dll>gadgetron_core_writers</dll><classname>ImageWriter</classname></writer>
  </writers>
  <stream>
    <!-- Whitens with the noise scan of this measurement, or of the earlier one that the header names. -->
    <gadget><dll>gadgetron_mricore</dll><classname>NoiseAdjustGadget</classname></gadget>
    <external>
      <connect address="127.0.0.1" port="9012"/>
      <configuration>
        <property name="pixels" value="integer"/>
      </configuration>
    </external>
    <!-- Add no AutoScaleGadget: it scales each image by itself, which changes the ratios between them. -->
    <gadget><dll>gadgetron_mricore</dll><classname>ImageFinishGadget</classname></gadget>
  </stream>
</configuration>
